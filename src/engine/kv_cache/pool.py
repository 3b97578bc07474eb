"""The tensors behind the scheduler's blocks, and how the KV groups share them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from despina.engine.kv_cache.block_tables import BlockTables
from despina.engine.kv_cache.group import KVGroup, can_roll_back
from despina.engine.kv_cache.inputs import LayerCache
from despina.engine.kv_cache.kinds.base import GroupArrays
from despina.engine.kv_cache.kinds.recurrent import RecurrentState
from despina.engine.kv_cache.spec import AttentionLayer, AttentionSpec, keys_last_one_step
from despina.engine.ops.interface import PagedKV, PagedState, StateShape
from despina.errors import LoadError

_STATE_TO_KV = 4  # states are saved so far apart that they take at most this many times the room of the KV
_STATE_DTYPE = torch.float32
_STATE_ALIGNMENT = 16  # bytes, for vector loads


class CachedLayers(Protocol):
    """What a model keeps in the cache. A ModelSpec is one."""

    @property
    def attention_layers(self) -> list[AttentionLayer]: ...

    @property
    def states(self) -> tuple[StateShape, ...]: ...


class StatePlace(NamedTuple):
    """Where one recurrent op keeps its state."""

    part: int  # which of the state's blocks
    offset: int  # in bytes


def _state_bytes(shape: StateShape) -> int:
    num_bytes = math.prod(shape.sizes) * _STATE_DTYPE.itemsize
    return math.ceil(num_bytes / _STATE_ALIGNMENT) * _STATE_ALIGNMENT


def _place_states(states: Sequence[StateShape], bytes_per_block: int) -> list[StatePlace]:
    """Pack `states` into blocks in their order, so that none straddles two blocks."""
    places = []
    part = 0
    offset = 0
    for shape in states:
        size = _state_bytes(shape)
        if offset + size > bytes_per_block:
            part += 1
            offset = 0
        places.append(StatePlace(part, offset))
        offset += size
    return places


def _indexers_per_tensor(spec: AttentionSpec, block_size: int) -> int:
    """Count the indexers whose keys fit in the room of one of the group's tensors."""
    indexer = spec.indexer
    assert indexer is not None
    indexer.check_block_size(block_size)
    count = spec.kv_width * indexer.pool_size // indexer.size
    if not count:
        raise LoadError("an indexer whose keys are larger than a rank's own keys is not supported")
    return count


class KVLayout:
    """Sorts layers into groups, and divides a block among each group's layers.

    The pool is a stack of planes, and a block is one cell in each plane. There is a plane for each tensor of
    the largest group: usually the keys and the values of each of its layers. A smaller group gives each of
    its tensors several planes, and a layer with narrower KV fits several pages in a cell. Either way, that
    group's block holds more tokens.

    Index keys are small, so those of several layers share one more tensor of their group.

    With recurrent layers, cells are widened until a block holds one layer's state.

    If the keys last for one step, each layer reads only those that it has just stored. So all layers share
    the tensors of one, and the pool is only a scratch buffer for a step's rows.
    """

    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        block_size: int,
        dtype: torch.dtype = torch.bfloat16,
        states: Sequence[StateShape] = (),
    ) -> None:
        self.layers = layers
        self.block_size = block_size
        self.dtype = dtype
        self.states = states
        self.is_scratch = keys_last_one_step(layers)
        if self.is_scratch and (states or not all(layer.spec.kind.lasts_one_step for layer in layers)):
            raise LoadError("a model in which only some layers keep a cache is not supported")

        # The size of a block.
        self.num_layers = Counter(layer.spec for layer in layers if layer.shares is None)
        if self.is_scratch:
            self.num_layers = Counter(self.num_layers.keys())
        num_tensors = {spec: count * spec.kind.num_tensors for spec, count in self.num_layers.items()}
        num_indexers = Counter(layer.spec for layer in layers if layer.has_indexer)
        for spec, count in num_indexers.items():
            num_tensors[spec] += math.ceil(count / _indexers_per_tensor(spec, block_size))
        self._num_tensors = num_tensors
        self.specs = list(num_tensors)  # of the attention groups, which come first
        self.num_planes = max(num_tensors.values(), default=1)
        kv_widths = [spec.kv_width for spec in self.specs]
        self.cell_width = math.lcm(*kv_widths)
        if states:
            layer_bytes = sum(_state_bytes(shape) for shape in set(states))
            self.cell_width *= math.ceil(layer_bytes / self.bytes_per_block)

        # The attention groups.
        self.planes_per_tensor = [self.num_planes // count for count in num_tensors.values()]
        self.pages_per_cell = [self.cell_width // width for width in kv_widths]
        groups = []
        for index, spec in enumerate(self.specs):
            num_pages = self.planes_per_tensor[index] * self.pages_per_cell[index]
            groups.append(KVGroup(block_size * num_pages, spec.kind))

        # The group of recurrent states.
        self.state_places = _place_states(states, self.bytes_per_block)
        self.state_group: KVGroup | None = None
        if states:
            num_parts = self.state_places[-1].part + 1
            block_tokens = [group.block_tokens for group in groups]
            entry_tokens = math.lcm(block_size, *block_tokens)
            save_stride = math.ceil(num_parts / _STATE_TO_KV)
            self.state_group = KVGroup(entry_tokens, RecurrentState(num_parts), save_stride)
            groups.append(self.state_group)

        self.groups = tuple(groups)
        self.can_roll_back = can_roll_back(groups)

    @classmethod
    def of(cls, spec: CachedLayers, block_size: int, dtype: torch.dtype) -> Self:
        return cls(spec.attention_layers, block_size, dtype, spec.states)

    @property
    def bytes_per_block(self) -> int:
        return self.num_planes * self.block_size * self.cell_width * self.dtype.itemsize

    @property
    def blocks_per_token(self) -> float:
        total = 0.0
        for group in self.groups:
            if group.kind.follows_text:
                total += group.kind.width / group.save_interval
        return total

    @property
    def cross_group(self) -> int:
        """The index of the group that holds a prompt's cross keys. The model must have one."""
        follows_text = [group.kind.follows_text for group in self.groups]
        return follows_text.index(False)

    def blocks_to_keep(self, num_tokens: int) -> int:
        """Count the blocks that keep `num_tokens` of text in every layer, with no window freeing any."""
        return sum(group.num_kept_blocks(num_tokens) for group in self.groups)

    def scratch_blocks(self, num_rows: int) -> int:
        """Count the blocks of scratch that a step of `num_rows` needs. A model with a cache needs none."""
        if not self.is_scratch:
            return 0
        return math.ceil(num_rows / self.block_size)

    def bytes_per_token(self, in_window: bool) -> int:
        """Return the bytes of a token of text, in the layers with a window or in those without."""
        num_elements = 0
        for spec, num_tensors in self._num_tensors.items():
            has_window = spec.kind.reach is not None
            if spec.kind.follows_text and has_window == in_window:
                num_elements += num_tensors * spec.kv_width
        return num_elements * self.dtype.itemsize


class KVPool:
    """One tensor that holds every block, and each layer's view of it."""

    def __init__(self, layout: KVLayout, num_blocks: int, device: torch.device) -> None:
        self.layout = layout
        self.block_size = layout.block_size
        self.num_blocks = num_blocks
        num_allocated = num_blocks + 1  # the padding rows of a CUDA graph write to the spare one
        num_cells = layout.num_planes * num_allocated
        cell_size = layout.block_size * layout.cell_width
        # Left empty: on a CPU, the system then backs a page only when a request first writes to it.
        self.cells = torch.empty((num_cells, cell_size), device=device, dtype=layout.dtype)

        # Either each block or each plane lies in one piece. A state needs its block to. On a CPU, the blocks
        # in use then fill their huge pages, where each plane would have one that is nearly empty.
        self.has_whole_blocks = bool(layout.states) or (device.type == "cpu" and not layout.is_scratch)
        # The strides are in cells.
        if self.has_whole_blocks:
            self._plane_stride = 1
            self._block_stride = layout.num_planes
            by_block = self.cells.view(1, num_allocated, -1)
        else:
            self._plane_stride = num_allocated
            self._block_stride = 1
            by_block = self.cells.view(layout.num_planes, num_allocated, -1)
        # Steps that are only timed read a block for each group, and NaN there could derail a router.
        first_blocks = by_block[:, : len(layout.groups)]
        first_blocks.view(torch.uint8).zero_()
        # For copies: [piece, block, byte]. A block has one piece, or one in each plane.
        self.block_bytes = by_block.view(torch.uint8)[:, :num_blocks]

        # By group: a block's pages are `block * page_strides + page_offsets`.
        self._page_strides: list[int] = []
        self._page_offsets: list[np.ndarray] = []
        for num_planes, num_pages in zip(layout.planes_per_tensor, layout.pages_per_cell, strict=True):
            plane_starts = np.arange(num_planes) * self._plane_stride * num_pages
            offsets = plane_starts[:, None] + np.arange(num_pages)
            self._page_strides.append(self._block_stride * num_pages)
            self._page_offsets.append(offsets.ravel())
        if layout.state_group:  # its tables hold the blocks themselves
            self._page_strides.append(1)
            self._page_offsets.append(np.zeros(1, np.int64))

        self.layers = self._layer_caches()  # for each of the model's attention layers
        self.states = self._paged_states()  # for each of its recurrent ops

    def _layer_caches(self) -> list[LayerCache]:
        """A group's tensors are all its layers' keys, then all their values, and then their index keys."""
        layout = self.layout
        caches: list[LayerCache] = []
        num_placed = Counter[int]()  # layers, by group
        num_indexers = Counter[int]()
        for layer in layout.layers:
            if layer.shares is not None:
                caches.append(caches[layer.shares])
                continue
            group = layout.specs.index(layer.spec)
            num_layers = layout.num_layers[layer.spec]
            numbers = range(num_placed[group], layer.spec.kind.num_tensors * num_layers, num_layers)
            tensors = [self._pages(group, number) for number in numbers]
            if not layout.is_scratch:
                num_placed[group] += 1
            index_pages = None
            if layer.has_indexer:
                index_pages = self._index_pages(group, num_indexers[group])
                num_indexers[group] += 1
            pages = PagedKV(keys=tensors[0], values=tensors[-1])
            caches.append(LayerCache(pages, group, index_pages))
        return caches

    def _index_pages(self, group: int, number: int) -> Tensor:
        """View the keys of a group's indexer `number`. It has one part of each page of a tensor."""
        spec = self.layout.specs[group]
        assert spec.indexer is not None
        first_tensor = spec.kind.num_tensors * self.layout.num_layers[spec]
        tensor, part = divmod(number, _indexers_per_tensor(spec, self.block_size))
        shared = self._pages(group, first_tensor + tensor).flatten(1)
        shape = (self.block_size // spec.indexer.pool_size, 1, spec.indexer.size)
        part_size = math.prod(shape)
        return shared.narrow(1, part * part_size, part_size).unflatten(1, shape)

    def _pages(self, group: int, number: int) -> Tensor:
        """View a group's tensor `number` as pages, from its first plane's first block to the spare."""
        spec = self.layout.specs[group]
        num_planes = self.layout.planes_per_tensor[group]
        first_plane = number * num_planes
        first_cell = first_plane * self._plane_stride
        last_plane = first_plane + num_planes - 1
        last_cell = last_plane * self._plane_stride + self.num_blocks * self._block_stride
        cells = self.cells[first_cell : last_cell + 1]
        return cells.view(-1, self.block_size, spec.num_kv_heads, spec.head_size)

    def _paged_states(self) -> list[PagedState]:
        states = []
        for shape, place in zip(self.layout.states, self.layout.state_places, strict=True):
            blocks = self.cells.view(self.num_blocks + 1, -1).view(_STATE_DTYPE)
            start = place.offset // _STATE_DTYPE.itemsize
            own = blocks.narrow(1, start, math.prod(shape.sizes))
            states.append(PagedState(own.unflatten(1, shape.sizes), place.part))
        return states

    def pages_of(self, group: int, block_ids: Sequence[int]) -> np.ndarray:
        """Expand a group's `block_ids` to their pages: the block table that its layers read."""
        first_pages = np.array(block_ids, np.int64) * self._page_strides[group]
        pages = first_pages[:, None] + self._page_offsets[group]
        return pages.ravel()

    def new_block_tables(self, max_num_reqs: int, context_length: int) -> list[BlockTables]:
        """Make each group's empty block tables."""
        tables = []
        for index, group in enumerate(self.layout.groups):
            width = self._num_pages(index, group.num_blocks(context_length))
            tables.append(BlockTables(max_num_reqs, width, self.block_size, group.block_tokens))
        return tables

    def padding(self, num_rows: int) -> list[GroupArrays]:
        """Make each group's arrays for a graph's padding, which writes only to the spare block."""
        by_group = []
        for index, group in enumerate(self.layout.groups):
            spare_page = self.num_blocks * self._page_strides[index]
            by_group.append(group.kind.padding(num_rows, spare_page * self.block_size))
        return by_group

    def max_step_pages(self, num_sequences: int, num_rows: int, context_length: int) -> int:
        """Return the most pages that the block tables of a step with `num_sequences` and `num_rows` hold."""
        total = self._max_cross_pages
        for index, group in enumerate(self.layout.groups):
            num_blocks = num_sequences * group.num_blocks(context_length)
            if group is self.layout.state_group:  # a step has only the entries that its chunks touch
                num_blocks = group.num_blocks(num_rows) + 2 * num_sequences * group.kind.width
            total += self._num_pages(index, num_blocks) + self.layout.scratch_blocks(num_rows)
        return total

    @property
    def max_cross_keys(self) -> int:
        """The most cross keys that the pool can hold: 0 for a model without cross-attention."""
        return self._max_cross_pages * self.block_size

    @property
    def _max_cross_pages(self) -> int:
        """The context length does not bound a request's cross keys, so only the pool's size does."""
        total = 0
        for index, group in enumerate(self.layout.groups):
            if not group.kind.follows_text and not group.kind.lasts_one_step:
                total += self._num_pages(index, self.num_blocks)
        return total

    def _num_pages(self, group: int, num_blocks: int) -> int:
        return num_blocks * len(self._page_offsets[group])
