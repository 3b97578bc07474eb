"""The recurrent layer of Qwen3-Next and Qwen3.5: a convolution, the gated delta rule and a gated norm."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from despina.engine.layers.experts import ALIGNMENT
from despina.engine.layers.linear import (
    ColumnParallelLinear,
    Linear,
    RowParallelLinear,
    UnpackedLinearMethod,
    empty_parameter,
)
from despina.engine.layers.spec import DecoderSpec, Shard
from despina.engine.layers.transformer import Norm, StepInputs
from despina.engine.ops.interface import DeltaGates, Ops, StateShape


class Heads(NamedTuple):
    """The outputs of one matrix, which the ranks divide by head."""

    number: int
    size: int

    @property
    def width(self) -> int:
        return self.number * self.size

    def on(self, shard: Shard) -> "Heads":
        """Return this rank's heads. If there are fewer than ranks, several ranks hold each."""
        return Heads(len(shard.share_of(self.number)), self.size)

    def rows_on(self, shard: Shard) -> slice:
        own = shard.share_of(self.number)
        return slice(own.start * self.size, own.stop * self.size)


class DeltaNetSpec(NamedTuple):
    """The sizes of a recurrent layer. Queries have the sizes of keys, and neighbouring values share both."""

    keys: Heads
    values: Heads
    num_taps: int
    is_quantized: bool = False  # then the gates' matrices, which stay in 16 bits, differ from the others

    def can_divide(self, num_ranks: int) -> bool:
        is_divided = self.keys.number % num_ranks == 0
        is_replicated = num_ranks % self.keys.number == 0
        return self.values.number % num_ranks == 0 and (is_divided or is_replicated)

    def states(self, shard: Shard) -> tuple[StateShape, StateShape]:
        """Return what this rank keeps of one layer's convolution and of its delta rule."""
        keys = self.keys.on(shard)
        values = self.values.on(shard)
        num_channels = 2 * keys.width + values.width
        convolution = StateShape("conv", (self.num_taps - 1, num_channels))
        return convolution, StateShape("delta", (values.number, keys.size, values.size))


class _ByHead(Linear):
    """Several matrices as one, sharded by outputs. Each has heads of its own number and size."""

    def __init__(self, in_size: int, heads: dict[str, Heads], shard: Shard) -> None:
        self._heads = heads
        heights = {name: heads[name].width for name in heads}
        super().__init__(in_size, heights, bias=False, shard=shard)

    def _rows(self, height: int, name: str) -> slice:
        return self._heads[name].rows_on(self.shard)


class _Projection(_ByHead, ColumnParallelLinear):
    """A product with such matrices, which an adapter may change."""


class _GateProjection(_Projection):
    """The projection to a head's two gates. Their errors would build up in the state."""

    is_quantizable = False


class _Taps(_ByHead):
    """Holds the convolution's weight [channels, taps], whose rows are sharded as its inputs are."""

    method_type = UnpackedLinearMethod


class GatedNorm(Norm):
    """RMSNorm of each head, times the SiLU of a gate. Unlike the model's other norms, it has no offset."""

    def forward(self, x: Tensor, gates: Tensor) -> Tensor:  # type: ignore[override]
        return self.ops.gated_norm(x, gates, self.weight, self.style.eps)


class GatedDeltaNet(nn.Module):
    """A rank runs its own heads and keeps their states. Only the last product joins the ranks."""

    def __init__(self, spec: DecoderSpec, sizes: DeltaNetSpec, ops: Ops, first_state: int) -> None:
        """The layer's two states are the step's `states` from `first_state` on."""
        super().__init__()
        self.ops = ops
        self._first_state = first_state
        shard = spec.shard
        keys = sizes.keys
        values = sizes.values
        self._keys = keys.on(shard)
        self._values = values.on(shard)

        inputs = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values, "in_proj_z": values}
        gate = Heads(values.number, size=1)
        gates = {"in_proj_b": gate, "in_proj_a": gate}
        # One product makes them all, unless the matrices differ in form or its rows would not be aligned.
        self.gates_proj: _GateProjection | None = None
        if sizes.is_quantized or 2 * self._values.number % ALIGNMENT:
            self.gates_proj = _GateProjection(spec.hidden_size, gates, shard)
        else:
            inputs |= gates
        self.in_proj = _Projection(spec.hidden_size, inputs, shard)
        channels = {"conv1d_q": keys, "conv1d_k": keys, "conv1d_v": values}
        self.conv1d = _Taps(sizes.num_taps, channels, shard)
        # Every rank has these two whole.
        self._own_heads = gate.rows_on(shard)
        self.A_log = empty_parameter(values.number, dtype=torch.float32)
        self.dt_bias = empty_parameter(values.number, dtype=torch.float32)
        self.norm = GatedNorm(values.size, spec, ops)
        self.out_proj = RowParallelLinear(values.width, spec.hidden_size, bias=False, shard=shard)

    def forward(self, x: Tensor, inputs: StepInputs) -> Tensor:
        batch = inputs.state_batch
        assert batch is not None
        conv_state = inputs.states[self._first_state]
        delta_state = inputs.states[self._first_state + 1]
        widths = [self._keys.width, self._keys.width, self._values.width]

        ends = [sum(widths), sum(widths) + self._values.width]
        channels, output_gates, gate_inputs = self.in_proj(x).tensor_split(ends, dim=1)
        if self.gates_proj is not None:
            gate_inputs = self.gates_proj(x)
        taps = self.conv1d.weight
        channels = self.ops.convolve(channels, taps, bias=None, silu=True, state=conv_state, batch=batch)
        queries, keys, values = channels.split(widths, dim=1)
        output = self.ops.delta_rule(
            queries.unflatten(1, self._keys),
            keys.unflatten(1, self._keys),
            values.unflatten(1, self._values),
            self._gates(gate_inputs),
            delta_state,
            batch,
        )
        output = self.norm(output, output_gates.unflatten(1, self._values))
        return self.out_proj(output.flatten(1))

    def _gates(self, gate_inputs: Tensor) -> DeltaGates:
        rate_logits, steps = gate_inputs.chunk(2, dim=1)
        log_speeds = self.A_log[self._own_heads]
        step_biases = self.dt_bias[self._own_heads]
        return DeltaGates(steps, rate_logits, log_speeds, step_biases)
