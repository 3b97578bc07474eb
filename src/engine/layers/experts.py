"""The routed experts of a layer (vLLM's FusedMoE). Their weights are two linear layers, stacked by expert."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from despina.engine.layers.linear import Linear, LinearMethod, frozen_parameter
from despina.engine.layers.spec import Shard
from despina.engine.ops.interface import ExpertWeights, Gate, Ops
from despina.engine.ops.quantized_check import ExpertsForManyRows, checked_experts, checked_outside_experts
from despina.engine.ops.quantized_weight import QuantizedWeight, stack
from despina.errors import LoadError

ALIGNMENT = 8  # of an expert's sizes, on every rank
Matrix = Tensor | QuantizedWeight


class ExpertMethod(LinearMethod):
    """Holds the experts as one stack of rows, dense or `quantized`. FusedExperts packs and applies it."""

    def __init__(self, quantized: QuantizedWeight | None = None) -> None:
        self.quantized = quantized

    def process_weights_after_loading(self, layer: Linear, ops: Ops, keeps_weight: bool) -> None:
        pass


def _form_of(matrix: Matrix) -> tuple[object, ...]:
    """Return what the matrices of one stack of experts have in common."""
    if isinstance(matrix, Tensor):
        return matrix.shape[1], matrix.dtype
    return matrix.form, matrix.order is None


class ExpertShare(NamedTuple):
    """The experts that a rank holds, and its rows and columns of each one's matrices."""

    experts: range
    rows: slice
    columns: slice


class ExpertLinear(Linear):
    """One projection of all `count` experts. It fuses their matrices, under names such as `0.gate_proj`."""

    method_type = ExpertMethod

    def __init__(
        self,
        count: int,
        heights: dict[str, int],
        in_size: int,
        bias: bool,
        share: ExpertShare,
    ) -> None:
        self.held = share.experts
        self._share = share
        self._holds_all = len(self.held) == count
        all_heights = {}
        for expert in range(count):
            for name, height in heights.items():
                all_heights[f"{expert}.{name}"] = height
        super().__init__(in_size, all_heights, bias)

    def stacked(self) -> ExpertWeights:
        weight = getattr(self.method, "quantized", None) or self.weight
        return ExpertWeights(weight, self.bias, len(self.held))

    def can_append(self, matrices: list[Matrix]) -> bool:
        """Say whether `matrices` can be one more expert. With expert parallelism, they cannot."""
        weight, bias, count = self.stacked()
        if bias is not None or not self._holds_all:
            return False
        height = sum(matrix.shape[0] for matrix in matrices)
        is_alike = all(_form_of(matrix) == _form_of(weight) for matrix in matrices)
        return is_alike and height * count == weight.shape[0]

    def append(self, matrices: list[Any]) -> None:
        """Copy `matrices` in as the expert after the last."""
        weight = self.stacked().weight
        if isinstance(weight, Tensor):
            self.weight = frozen_parameter(torch.cat([weight, *matrices]))
        else:
            self.method = ExpertMethod(stack([weight, *matrices]))
        self.held = range(self.held.start, self.held.stop + 1)

    def adopt(self, weight: Tensor | None, bias: Tensor | None) -> None:
        """Take this rank's part of `weight` [experts, matrices, rows, columns] and of its `bias`."""
        held = slice(self.held.start, self.held.stop)
        rows = self._share.rows
        columns = self._share.columns
        if weight is not None:
            part = weight[held, :, rows, columns]
            if part.shape != weight.shape:  # a view would keep the other ranks' parts in memory
                part = part.new_empty(part.shape).copy_(part)
            part = part.contiguous()
            self.weight = frozen_parameter(part.flatten(0, 2))
        if bias is not None:
            # Where the ranks' outputs are summed, only rank 0 adds the bias.
            factor = 0 if columns.start else 1
            own_bias = bias[held, :, rows].flatten()
            self.bias = frozen_parameter(own_bias * factor)

    def _rows(self, height: int, name: str) -> slice:
        expert = int(name.partition(".")[0])
        if expert in self.held:
            return self._share.rows
        return slice(0, 0)

    def _columns(self, width: int) -> slice:
        return self._share.columns


def _sharding_unit(mlp_size: int, num_ranks: int) -> int:
    """Choose the steps in which an expert is cut. The GPU's kernels load ahead only at multiples of 16."""
    for unit in (32, 16):
        if mlp_size % unit == 0 and mlp_size >= unit * num_ranks:
            return unit
    return ALIGNMENT


def _divide_experts(count: int, mlp_size: int, shard: Shard) -> tuple[range, slice]:
    """Return the experts that this rank holds, and its part of each one's `mlp_size`."""
    unit = _sharding_unit(mlp_size, shard.num_ranks)
    num_units = mlp_size // unit
    num_to_divide = count if shard.expert_parallel else num_units
    if num_to_divide < shard.num_ranks:
        way = "without" if shard.expert_parallel else "with"
        raise LoadError(
            f"{count} experts of width {mlp_size} cannot be divided among {shard.num_ranks} ranks; "
            f"try {way} `enable_expert_parallel`"
        )
    if shard.expert_parallel:
        return shard.share_of(count), slice(0, num_units * unit)
    units = shard.share_of(num_units)
    start = units.start * unit
    end = units.stop * unit
    return range(count), slice(start, end)


class FusedExperts(nn.Module):
    """Runs a layer's experts as one op.

    Each rank has a slice of every expert or, with expert parallelism, some whole ones.
    """

    ops: Ops | None = None
    top_k = 1
    _packed: tuple[ExpertWeights, ExpertWeights] | None = None
    _outside: ExpertsForManyRows | None = None

    def __init__(self, count: int, size: int, mlp_size: int, gate: Gate, shard: Shard) -> None:
        super().__init__()
        self.gate = gate
        self._count = count
        self._num_ranks = shard.num_ranks
        held, inner = _divide_experts(count, mlp_size, shard)
        outer = slice(0, size)
        up_heights = {"up_proj": mlp_size}
        if gate.gated:
            up_heights = {"gate_proj": mlp_size, "up_proj": mlp_size}
        up_share = ExpertShare(held, rows=inner, columns=outer)
        down_share = ExpertShare(held, rows=outer, columns=inner)
        self.up = ExpertLinear(
            count,
            heights=up_heights,
            in_size=size,
            bias=gate.has_bias,
            share=up_share,
        )
        down_heights = {"down_proj": size}
        self.down = ExpertLinear(
            count,
            heights=down_heights,
            in_size=mlp_size,
            bias=gate.has_bias,
            share=down_share,
        )

    def prepare(self, ops: Ops, top_k: int) -> None:
        """Set the ops to run on, and how many experts each token passes."""
        self.ops = ops
        active_share = top_k / self._count
        self.up.active_share = active_share
        self.down.active_share = active_share

    def pack(self, like: Tensor) -> None:
        """Hand the loaded weights over to the ops. `like` has the model's device and dtype."""
        assert self.ops is not None
        up = self.up.stacked()
        down = self.down.stacked()
        is_dense = isinstance(up.weight, Tensor) and isinstance(down.weight, Tensor)
        if not is_dense:
            self.ops = checked_experts(self.ops, up, down, self.gate, like)
            self._outside = checked_outside_experts(self.ops, up, down, self.gate, like)
        packed_up = self.ops.pack_experts(up)
        packed_down = self.ops.pack_experts(down)
        self._packed = (packed_up, packed_down)
        # Free the unpacked weights.
        for layer in (self.up, self.down):
            layer.method = ExpertMethod()
            layer._parameters.pop("weight", None)

    def forward(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Pass each row of `x` through the experts `ids` [tokens, top_k], and weigh them by `scores`."""
        if self.ops is None:  # a model in transformers' code is traced before its ops are chosen
            self.top_k = ids.shape[1]
            return x.clone()
        output = self.own_part(x, ids, scores)
        if self._num_ranks > 1:
            dist.all_reduce(output)
        return output

    def own_part(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Return this rank's part of the result. The ranks' parts add up to it."""
        assert self.ops is not None
        first_expert = self.up.held.start
        outside = self._outside
        if outside and ids.numel() >= outside.min_rows * self._count:
            return outside.run(x, ids, scores, first_expert)
        up, down = self._packed or (self.up.stacked(), self.down.stacked())
        return self.ops.experts(x, ids, scores, up, down, self.gate, first_expert)
