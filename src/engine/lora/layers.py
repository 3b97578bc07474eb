"""Layers that adapters change, for several adapters and the base model in one batch.

The adapters in use sit in slots. A layer multiplies by the weights of all slots at once, and zeroes what is
not a token's own. So a step's shapes do not depend on its adapters, and a CUDA graph can capture it. Where
an adapter has a whole layer of its own, that runs on all rows, and the adapter's rows keep its result.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from despina.engine.layers.linear import Linear
from despina.errors import LoadError

_Copy = TypeVar("_Copy")


class LoRAWeights(NamedTuple):
    a: Tensor  # [rank, in_size]
    b: Tensor  # [out_size, rank], scaled


class LinearChange(NamedTuple):
    """What one adapter does to this rank's share of a linear layer."""

    pair: LoRAWeights
    matrices: list[tuple[slice, Tensor]]  # those that it replaces, each with its outputs
    added_bias: Tensor


class Selection(NamedTuple):
    adapters: Tensor  # [rows]: the number of each row's adapter; 0 is the base model
    is_other_slot: Tensor  # [rows, slots, 1]
    present: Container[int]  # the adapters that a row may have

    def each(self, copies: Mapping[int, _Copy]) -> Iterator[tuple[Tensor, _Copy]]:
        """Yield the present adapters' `copies`, each after a mask [rows, 1] of its rows."""
        for adapter, copy in copies.items():
            if adapter in self.present:
                yield (self.adapters == adapter)[:, None], copy


class LoRAMapping:
    """Which adapter each row of the current call uses. All of a decoder's layers share one."""

    selection: Selection | None = None  # None if all rows use the base model


def on_host(pair: LoRAWeights, like: Tensor) -> LoRAWeights:
    """Return `pair` in the dtype of `like`, ready to be copied to its device."""
    a = pair.a.to(like.dtype)
    b = pair.b.to(like.dtype)
    if not (a.isfinite().all() and b.isfinite().all()):  # other requests' rows are multiplied by B too
        raise LoadError(f"a LoRA adapter's matrices overflow {like.dtype}; set `dtype` to bfloat16")
    if like.is_cuda:  # so that the copy does not wait for the step under way
        return LoRAWeights(a.pin_memory(), b.pin_memory())
    return LoRAWeights(a, b)


class Slots:
    """One layer's A and B matrices. All adapters' stay on the host; the slots are on the device of `like`."""

    def __init__(self, pairs: Sequence[LoRAWeights], num_slots: int, like: Tensor, min_rank: int = 0) -> None:
        """`pairs` has the base model's, of rank 0, and then each adapter's. Later ones fit `min_rank`."""
        self.stored = {number: on_host(pair, like) for number, pair in enumerate(pairs) if len(pair.a)}
        rank = max(min_rank, *(len(pair.a) for pair in pairs))
        self.rank = -(-rank // 8) * 8  # tensor cores want multiples of 8
        self._a = like.new_zeros(num_slots, self.rank, pairs[0].a.shape[1])
        self._b = like.new_zeros(len(pairs[0].b), num_slots, self.rank)

    def fill(self, slot: int, adapter: int) -> None:
        slot_a = self._a[slot].zero_()
        slot_b = self._b[:, slot].zero_()
        if pair := self.stored.get(adapter):
            rank = len(pair.a)
            slot_a[:rank].copy_(pair.a, non_blocking=True)
            slot_b[:, :rank].copy_(pair.b, non_blocking=True)

    def add_product(self, output: Tensor, x: Tensor, selection: Selection) -> None:
        self._add(output, x @ self._a.flatten(0, 1).T, selection)

    def add_look_up(self, output: Tensor, token_ids: Tensor, selection: Selection) -> None:
        self._add(output, self._a.flatten(0, 1).T.index_select(0, token_ids), selection)

    def _add(self, output: Tensor, low_rank: Tensor, selection: Selection) -> None:
        by_slot = low_rank.view(len(output), *self._a.shape[:2])
        output.addmm_(by_slot.masked_fill_(selection.is_other_slot, 0).flatten(1), self._b.flatten(1).T)


class _Wrapper(nn.Module):
    def __init__(self, base: nn.Module, mapping: LoRAMapping) -> None:
        super().__init__()
        self.base: Any = base
        self._mapping = mapping

    def __getattr__(self, name: str) -> Any:
        """Pass on the attributes of the base layer: transformers' code reads some, such as `weight`."""
        base = self._modules.get("base")
        return base if name == "base" and base is not None else getattr(base, name)


class LoRALinear(_Wrapper):
    def __init__(
        self, base: Linear, slots: Slots, changes: list[LinearChange], mapping: LoRAMapping, like: Tensor
    ) -> None:
        """`changes` has the base model's, which is empty, and then each adapter's."""
        super().__init__(base, mapping)
        self.slots = slots
        self._matrices = {
            adapter: [(outputs, matrix.to(like)) for outputs, matrix in change.matrices]
            for adapter, change in enumerate(changes)
            if change.matrices
        }
        # By adapter. The last row is for all that are added later.
        biases = torch.stack([*(change.added_bias for change in changes), torch.zeros(base.out_size)])
        self._added_biases = biases.to(like) if biases.any() else None

    def forward(self, x: Tensor) -> Tensor:
        base = self.base
        output = base.method.apply(base, x := base.own_inputs(x))
        if selection := self._mapping.selection:
            self._adapt(output.view(-1, output.shape[-1]), x.reshape(-1, x.shape[-1]), selection)
        return base.join_ranks(output)

    def _adapt(self, output: Tensor, x: Tensor, selection: Selection) -> None:
        bias = self.base.bias
        for is_own, matrices in selection.each(self._matrices):
            for outputs, matrix in matrices:
                own = F.linear(x, matrix, None if bias is None else bias[outputs].to(x.dtype))
                output[:, outputs] = torch.where(is_own, own, output[:, outputs])
        if self.slots.rank:
            self.slots.add_product(output, x, selection)
        if self._added_biases is not None:
            rows = selection.adapters.clamp(max=len(self._added_biases) - 1)
            output += self._added_biases.index_select(0, rows)


class HostLoRALinear(_Wrapper):
    """A tower's layer with one adapter's matrices, which are on the device only while the layer runs."""

    def __init__(self, base: nn.Module, pair: LoRAWeights) -> None:
        super().__init__(base, LoRAMapping())
        self._pair = pair

    def forward(self, x: Tensor) -> Tensor:
        a, b = (matrix.to(x, non_blocking=True) for matrix in self._pair)
        output: Tensor = self.base(x)
        return output + F.linear(F.linear(x, a), b)


class LoRAEmbedding(_Wrapper):
    """Embeddings with LoRA. `copies` are the tables of the adapters that have their own."""

    def __init__(
        self, base: nn.Module, slots: Slots, copies: Mapping[int, nn.Module], mapping: LoRAMapping
    ) -> None:
        super().__init__(base, mapping)
        self.slots = slots
        self._copies = copies
        self._look_up: Callable[[Tensor], Tensor] = getattr(base, "embed", base.__call__)

    def embed(self, token_ids: Tensor) -> Tensor:
        output = self._look_up(token_ids)
        if selection := self._mapping.selection:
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
        self, base: nn.Module, copies: Mapping[int, nn.Module], num_blocks: int, mapping: LoRAMapping
    ) -> None:
        super().__init__(base, mapping)
        self._copies = copies
        self._num_blocks = num_blocks

    def forward(self, *inputs: Any, **options: Any) -> Any:
        selection = self._mapping.selection
        if not selection:
            return self.base(*inputs, **options)
        # On copies of the inputs, since our norms add to the residual in place.
        others = [
            (is_own, copy(*tree_map_only(Tensor, Tensor.clone, inputs), **options))
            for is_own, copy in selection.each(self._copies)
        ]
        result = self.base(*inputs, **options)
        for is_own, own in others:
            if isinstance(result, tuple):  # with the residual, which no weight changes
                result = self._chosen(is_own, own[0], result[0]), *result[1:]
            else:
                result = self._chosen(is_own, own, result)
        return result

    def _chosen(self, is_own: Tensor, own: Tensor, other: Tensor) -> Tensor:
        shape = (self._num_blocks, len(is_own), -1)
        return torch.where(is_own, own.reshape(shape), other.reshape(shape)).reshape(other.shape)
