"""The routed experts of a layer (vLLM's FusedMoE). Their weights are two linear layers, stacked by expert."""

import torch.distributed as dist
from torch import Tensor, nn

from despina.engine.layers.linear import Linear, LinearMethod
from despina.engine.layers.spec import Shard
from despina.engine.ops.interface import ExpertWeights, Gate, Ops
from despina.engine.ops.quantized_check import ExpertsForManyRows, checked_experts, checked_outside_experts
from despina.engine.ops.quantized_weight import QuantizedWeight
from despina.errors import LoadError

ALIGNMENT = 8  # of an expert's sizes, on every rank


class ExpertMethod(LinearMethod):
    """Holds the experts as one stack of rows, dense or `quantized`. FusedExperts packs and applies it."""

    def __init__(self, quantized: QuantizedWeight | None = None) -> None:
        self.quantized = quantized

    def process_weights_after_loading(self, layer: Linear, ops: Ops, keeps_weight: bool) -> None:
        pass


class ExpertLinear(Linear):
    """One projection of every expert. This rank has these `rows` and `columns` of the `held` ones."""

    method_type = ExpertMethod

    def __init__(
        self,
        count: int,
        heights: dict[str, int],
        in_size: int,
        bias: bool,
        held: range,
        rows: slice,
        columns: slice,
    ) -> None:
        self.held = held
        self._own = (rows, columns)
        names = {f"{expert}.{name}": height for expert in range(count) for name, height in heights.items()}
        super().__init__(in_size, names, bias)

    def stacked(self) -> ExpertWeights:
        return ExpertWeights(
            getattr(self.method, "quantized", None) or self.weight, self.bias, len(self.held)
        )

    def adopt(self, weight: Tensor | None, bias: Tensor | None) -> None:
        """Take this rank's part of `weight` [experts, matrices, rows, columns]. A whole one is not copied."""
        (rows, columns), held = self._own, slice(self.held.start, self.held.stop)
        if weight is not None:
            part = weight[held, :, rows, columns]
            part = part.contiguous() if part.shape == weight.shape else part.new_empty(part.shape).copy_(part)
            self.weight = nn.Parameter(part.flatten(0, 2), requires_grad=False)
        if bias is not None:  # where the ranks' outputs are summed, only rank 0 adds it
            self.bias = nn.Parameter(bias[held, :, rows].flatten() * (not columns.start), requires_grad=False)

    def _rows(self, height: int, name: str) -> slice:
        return self._own[0] if int(name.partition(".")[0]) in self.held else slice(0, 0)

    def _columns(self, width: int) -> slice:
        return self._own[1]


class FusedExperts(nn.Module):
    """Each rank has a slice of every expert or, with expert parallelism, some whole ones."""

    ops: Ops | None = None
    top_k = 1
    _packed: tuple[ExpertWeights, ExpertWeights] | None = None
    _outside: ExpertsForManyRows | None = None

    def __init__(self, count: int, size: int, mlp_size: int, gate: Gate, shard: Shard) -> None:
        super().__init__()
        self.gate = gate
        self._count = count
        self._num_ranks = shard.num_ranks
        # The GPU's kernels load ahead only at widths that are multiples of 16.
        fitting = (one for one in (32, 16) if mlp_size % one == 0 and mlp_size >= one * shard.num_ranks)
        held, units = range(count), range(mlp_size // (unit := next(fitting, ALIGNMENT)))
        if len(held if shard.expert_parallel else units) < shard.num_ranks:
            way = "without" if shard.expert_parallel else "with"
            raise LoadError(
                f"{count} experts of width {mlp_size} cannot be divided among {shard.num_ranks} ranks; "
                f"try {way} `enable_expert_parallel`"
            )
        held, units = (
            (shard.share_of(count), units) if shard.expert_parallel else (held, shard.share_of(len(units)))
        )
        inner = slice(units.start * unit, units.stop * unit)
        outer = slice(0, size)
        heights = dict.fromkeys(["gate_proj", "up_proj"] if gate.gated else ["up_proj"], mlp_size)
        self.up = ExpertLinear(count, heights, size, gate.has_bias, held, inner, outer)
        self.down = ExpertLinear(count, {"down_proj": size}, mlp_size, gate.has_bias, held, outer, inner)

    def prepare(self, ops: Ops, top_k: int) -> None:
        self.ops = ops
        self.up.active_share = self.down.active_share = top_k / self._count

    def pack(self, like: Tensor) -> None:
        """Hand the loaded weights over to the ops. `like` has the model's device and dtype."""
        assert self.ops is not None
        up = self.up.stacked()
        down = self.down.stacked()
        if not all(isinstance(one.weight, Tensor) for one in (up, down)):
            self.ops = checked_experts(self.ops, up, down, self.gate, like)
            self._outside = checked_outside_experts(self.ops, up, down, self.gate, like)
        self._packed = self.ops.pack_experts(up), self.ops.pack_experts(down)
        for layer in (self.up, self.down):
            layer.method = ExpertMethod()
            layer._parameters.pop("weight", None)

    def forward(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        if self.ops is None:  # a model in transformers' code is traced before its ops are chosen
            self.top_k = ids.shape[1]
            return x.clone()
        first_expert = self.up.held.start
        if self._outside and ids.numel() >= self._outside.min_rows * self._count:
            output = self._outside.run(x, ids, scores, first_expert)
        else:
            up, down = self._packed or (self.up.stacked(), self.down.stacked())
            output = self.ops.experts(x, ids, scores, up, down, self.gate, first_expert)
        if self._num_ranks > 1:
            dist.all_reduce(output)
        return output
