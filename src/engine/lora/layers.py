"""Layers that adapters change, for several adapters and the base model in one batch.

The adapters in use sit in slots. A layer multiplies by the weights of all slots at once, and zeroes what is
not a token's own. So a step's shapes do not depend on its adapters, and a CUDA graph can capture it. Where
an adapter has a whole layer of its own, that runs on all rows, and the adapter's rows keep its result.

A CPU's kernels multiply a row only by its own slot's B. That gives it the same bits in any slot and batch.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from despina.engine.layers.linear import Linear
from despina.engine.ops.interface import Ops
from despina.engine.ops.reference import REFERENCE_OPS
from despina.errors import LoadError

_Copy = TypeVar("_Copy")
_RANK_MULTIPLE = 8  # tensor cores want this


class LoRAWeights(NamedTuple):
    """An adapter's two matrices for one layer, which adds `x @ a.T @ b.T` to its output."""

    a: Tensor  # [rank, in_size]
    b: Tensor  # [out_size, rank], scaled

    @classmethod
    def empty(cls, in_size: int, out_size: int) -> "LoRAWeights":
        """Return a pair of rank 0, which changes nothing."""
        a = torch.zeros(0, in_size)
        b = torch.zeros(out_size, 0)
        return cls(a, b)

    @property
    def rank(self) -> int:
        return len(self.a)

    @property
    def in_size(self) -> int:
        return self.a.shape[1]

    @property
    def out_size(self) -> int:
        return len(self.b)

    def is_finite(self) -> bool:
        """Return whether it is safe in a slot: other requests' rows are multiplied by its B too."""
        return all(matrix.isfinite().all() for matrix in self)


class LinearChange(NamedTuple):
    """What one adapter does to this rank's share of a linear layer."""

    pair: LoRAWeights
    matrices: list[tuple[slice, Tensor]]  # those that it replaces, each with its outputs
    added_bias: Tensor


class Selection(NamedTuple):
    """The adapters of one call's rows."""

    adapters: Tensor  # [rows]: the number of each row's adapter; 0 is the base model
    is_other_slot: Tensor  # [rows, slots, 1]
    present: Container[int]  # the adapters that a row may have

    def take(self, rows: slice) -> "Selection":
        """Return the selection of some of the rows."""
        return Selection(self.adapters[rows], self.is_other_slot[rows], self.present)

    def each(self, copies: Mapping[int, _Copy]) -> Iterator[tuple[Tensor, _Copy]]:
        """Yield the present adapters' `copies`, each after a mask [rows, 1] of its rows."""
        for adapter, copy in copies.items():
            if adapter in self.present:
                is_own = self.adapters == adapter
                yield is_own[:, None], copy


class LoRAMapping:
    """Which adapter each row of the current call uses. All of a decoder's layers share one."""

    selection: Selection | None = None  # None if all rows use the base model


def on_host(pair: LoRAWeights, like: Tensor) -> LoRAWeights:
    """Return `pair` in the dtype of `like`, ready to be copied to its device."""
    a = pair.a.to(like.dtype)
    b = pair.b.to(like.dtype)
    if not LoRAWeights(a, b).is_finite():
        raise LoadError(f"a LoRA adapter's matrices overflow {like.dtype}; set `dtype` to bfloat16")
    if like.is_cuda:  # so that the copy does not wait for the step under way
        return LoRAWeights(a.pin_memory(), b.pin_memory())
    return LoRAWeights(a, b)


class Slots:
    """One layer's A and B matrices. All adapters' stay on the host; the slots are on the device of `like`."""

    def __init__(
        self,
        pairs: Sequence[LoRAWeights],
        num_slots: int,
        like: Tensor,
        min_rank: int = 0,
        ops: Ops = REFERENCE_OPS,
    ) -> None:
        """`pairs` has the base model's, of rank 0, and then each adapter's.

        `min_rank` leaves room for the adapters that are added later.
        """
        self.ops = ops
        self.stored: dict[int, LoRAWeights] = {}
        for number, pair in enumerate(pairs):
            if pair.rank:
                self.stored[number] = on_host(pair, like)
        highest_rank = max(pair.rank for pair in pairs)
        needed_rank = max(min_rank, highest_rank)
        self.rank = math.ceil(needed_rank / _RANK_MULTIPLE) * _RANK_MULTIPLE
        base = pairs[0]
        self._a = like.new_zeros(num_slots, self.rank, base.in_size)
        if ops.add_lora:  # which reads the outputs side by side
            self._b = like.new_zeros(num_slots, self.rank, base.out_size).permute(2, 0, 1)
        else:
            self._b = like.new_zeros(base.out_size, num_slots, self.rank)

    def fill(self, slot: int, adapter: int) -> None:
        """Copy the matrices of `adapter` into `slot`. If it has none for this layer, the slot holds zeros."""
        slot_a = self._a[slot].zero_()
        slot_b = self._b[:, slot].zero_()
        pair = self.stored.get(adapter)
        if pair:
            rank = pair.rank
            slot_a[:rank].copy_(pair.a, non_blocking=True)
            slot_b[:, :rank].copy_(pair.b, non_blocking=True)

    def add_product(self, output: Tensor, x: Tensor, selection: Selection) -> None:
        """Add to each row of `output` its adapter's product with that row of `x`."""
        all_a = self._a.flatten(0, 1)
        low_rank = self.ops.multiply_unpacked(x, all_a, None)
        self._add(output, low_rank, selection)

    def add_look_up(self, output: Tensor, token_ids: Tensor, selection: Selection) -> None:
        """Do the same for embeddings, where the product with A is the token's column of it."""
        all_a = self._a.flatten(0, 1)
        low_rank = all_a.T.index_select(0, token_ids)
        self._add(output, low_rank, selection)

    def add_head_products(
        self, output: Tensor, x: Tensor, part: slice, is_transposed: bool, selection: Selection
    ) -> None:
        """Do the same for each head of `x` [rows, heads, size], with that `part` of the head's outputs."""
        num_rows, num_heads, _ = x.shape
        all_a = self._a.flatten(0, 1)
        all_b = self._b.view(num_heads, -1, len(all_a))[:, part]
        low_rank = torch.einsum("tho,hor->thr", x, all_b) if is_transposed else x @ all_a.T
        by_slot = low_rank.reshape(num_rows, num_heads, -1, self.rank)
        low_rank = by_slot.masked_fill(selection.is_other_slot[:, None], 0).flatten(2)
        output += low_rank @ all_a if is_transposed else torch.einsum("thr,hor->tho", low_rank, all_b)

    def _add(self, output: Tensor, low_rank: Tensor, selection: Selection) -> None:
        """Multiply each row of `low_rank`, its product with every slot's A, by the B of its own slot."""
        num_slots = len(self._a)
        by_slot = low_rank.view(len(output), num_slots, self.rank)
        if self.ops.add_lora:
            self.ops.add_lora(output, by_slot, self._b.permute(1, 2, 0), selection.is_other_slot)
            return
        by_slot.masked_fill_(selection.is_other_slot, 0)
        all_b = self._b.flatten(1)
        output.addmm_(by_slot.flatten(1), all_b.T)


class _Wrapper(nn.Module):
    """Takes the place of the layer `base`, and applies the adapters that `mapping` gives to its rows."""

    def __init__(self, base: nn.Module, mapping: LoRAMapping) -> None:
        super().__init__()
        self.base: Any = base
        self._mapping = mapping

    def __getattr__(self, name: str) -> Any:
        """Pass on the attributes of the base layer: transformers' code reads some, such as `weight`."""
        base = self._modules.get("base")
        if name == "base" and base is not None:
            return base
        return getattr(base, name)


class LoRALinear(_Wrapper):
    """A linear layer with adapters. Their products are added before the ranks' results are joined."""

    def __init__(
        self,
        base: Linear,
        slots: Slots,
        changes: list[LinearChange],
        mapping: LoRAMapping,
        like: Tensor,
    ) -> None:
        """`changes` has the base model's, which is empty, and then each adapter's."""
        super().__init__(base, mapping)
        self.slots = slots
        self._matrices: dict[int, list[tuple[slice, Tensor]]] = {}
        for adapter, change in enumerate(changes):
            for outputs, matrix in change.matrices:
                replaced = self._matrices.setdefault(adapter, [])
                replaced.append((outputs, matrix.to(like).contiguous()))
        # There is a row for each adapter, and a last one for all that are added later.
        bias_rows = [change.added_bias for change in changes]
        bias_rows.append(torch.zeros(base.out_size))
        biases = torch.stack(bias_rows)
        self._added_biases = biases.to(like) if biases.any() else None

    def forward(self, x: Tensor) -> Tensor:
        base = self.base
        x = base.own_inputs(x)
        output = base.method.apply(base, x)
        selection = self._mapping.selection
        if selection:
            output_rows = output.view(-1, output.shape[-1])
            input_rows = x.reshape(-1, x.shape[-1])
            self._adapt(output_rows, input_rows, selection)
        return base.join_ranks(output)

    def _adapt(self, output: Tensor, x: Tensor, selection: Selection) -> None:
        bias = self.base.bias
        for is_own, matrices in selection.each(self._matrices):
            for outputs, matrix in matrices:
                own_bias = None if bias is None else bias[outputs].to(x.dtype)
                own = self.slots.ops.multiply_unpacked(x, matrix, own_bias)
                output[:, outputs] = torch.where(is_own, own, output[:, outputs])
        if self.slots.rank:
            self.slots.add_product(output, x, selection)
        if self._added_biases is not None:
            output += self._biases_of(selection)

    def _biases_of(self, selection: Selection) -> Tensor:
        assert self._added_biases is not None
        last_row = len(self._added_biases) - 1
        rows = selection.adapters.clamp(max=last_row)
        return self._added_biases.index_select(0, rows)

    # Latent attention multiplies by the base layer's matrix itself. These follow its `AdaptedByHead`.

    def adapt_heads(self, output: Tensor, x: Tensor, part: slice, is_transposed: bool = False) -> None:
        if not self._mapping.selection:
            return
        num_rows, num_heads, _ = x.shape
        selection = self._mapping.selection.take(slice(num_rows))
        for is_own, [(_, matrix)] in selection.each(self._matrices):
            heads = matrix.unflatten(0, (num_heads, -1))[:, part]
            own = torch.einsum("thi,hio->tho", x, heads if is_transposed else heads.mT)
            output.copy_(torch.where(is_own[:, None], own, output))
        if self.slots.rank:
            self.slots.add_head_products(output, x, part, is_transposed, selection)
        if self._added_biases is not None and not is_transposed:
            output += self._biases_of(selection).view(num_rows, num_heads, -1)[..., part]

    def adapt_as_row(self, output: Tensor, x: Tensor, row: int) -> None:
        if self._mapping.selection:
            self._adapt(output, x, self._mapping.selection.take(slice(row, row + 1)))


class HostLoRALinear(_Wrapper):
    """A tower's layer with one adapter's matrices, which are on the device only while the layer runs."""

    def __init__(self, base: nn.Module, pair: LoRAWeights) -> None:
        super().__init__(base, LoRAMapping())
        self._pair = pair

    def forward(self, x: Tensor) -> Tensor:
        a = self._pair.a.to(x, non_blocking=True)
        b = self._pair.b.to(x, non_blocking=True)
        output: Tensor = self.base(x)
        low_rank = F.linear(x, a)
        return output + F.linear(low_rank, b)


class LoRAEmbedding(_Wrapper):
    """Embeddings with LoRA. `copies` are the tables of the adapters that have their own."""

    def __init__(
        self,
        base: nn.Module,
        slots: Slots,
        copies: Mapping[int, nn.Module],
        mapping: LoRAMapping,
    ) -> None:
        super().__init__(base, mapping)
        self.slots = slots
        self._copies = copies
        self._look_up: Callable[[Tensor], Tensor] = getattr(base, "embed", base.__call__)

    def embed(self, token_ids: Tensor) -> Tensor:
        output = self._look_up(token_ids)
        selection = self._mapping.selection
        if selection:
            rows = output.view(-1, output.shape[-1])
            token_ids = token_ids.flatten()
            for is_own, copy in selection.each(self._copies):
                rows.copy_(torch.where(is_own, copy(token_ids), rows))
            if self.slots.rank:
                self.slots.add_look_up(rows, token_ids, selection)
        return output

    forward = embed


class LayerWithCopies(_Wrapper):
    """A layer, such as a norm, of which adapters have their own `copies`.

    Its output is `num_blocks` blocks, such as heads, each of which has the tokens in order.
    """

    def __init__(
        self,
        base: nn.Module,
        copies: Mapping[int, nn.Module],
        num_blocks: int,
        mapping: LoRAMapping,
    ) -> None:
        super().__init__(base, mapping)
        self._copies = copies
        self._num_blocks = num_blocks

    def forward(self, *inputs: Any, **options: Any) -> Any:
        selection = self._mapping.selection
        if not selection:
            return self.base(*inputs, **options)
        # The adapters' layers run first, and on clones, since our norms add to the residual in place.
        others = []
        for is_own, copy in selection.each(self._copies):
            own_inputs = tree_map_only(Tensor, Tensor.clone, inputs)
            own = copy(*own_inputs, **options)
            others.append((is_own, own))
        result = self.base(*inputs, **options)
        for is_own, own in others:
            if isinstance(result, tuple):  # with the residual, which no weight changes
                output, *rest = result
                output = self._chosen(is_own, own[0], output)
                result = (output, *rest)
            else:
                result = self._chosen(is_own, own, result)
        return result

    def _chosen(self, is_own: Tensor, own: Tensor, other: Tensor) -> Tensor:
        """Take the rows for which `is_own` holds from `own`, and the rest from `other`."""
        shape = (self._num_blocks, len(is_own), -1)
        chosen = torch.where(is_own, own.reshape(shape), other.reshape(shape))
        return chosen.reshape(other.shape)
