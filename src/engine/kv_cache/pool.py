"""The tensors behind the scheduler's blocks, and how the KV groups share them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch

from despina.engine.layers.spec import AttentionLayer, ModelSpec
from despina.engine.layers.transformer import LayerCache
from despina.engine.ops.interface import PagedKV, PagedState, StateShape
from despina.engine.scheduler.limits import KVGroup

_STATE_TO_KV = 4  # states are saved so far apart that they take at most this many times the room of the KV


def _state_bytes(shape: StateShape) -> int:
    return -(-math.prod(shape.sizes) // 4) * 16  # aligned for vector loads


class KVLayout:
    """Sorts layers into groups, and divides a block among each group's layers.

    The pool is a stack of planes, two for each layer of the largest group, and a block is one cell in each
    plane. A smaller group gives each of its layers several planes, and a layer with narrower KV fits several
    pages in a cell. Either way, that group's block holds more tokens.

    With recurrent layers, cells are widened until a block holds one layer's state.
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
        counts = Counter(layer.spec for layer in layers if layer.shares is None)
        self.specs = list(counts)  # of the attention groups
        self.num_planes = max(counts.values())  # of keys, and as many of values
        self.cell_width = math.lcm(*(spec.kv_width for spec in counts))
        self.cell_width *= max(1, -(-sum(map(_state_bytes, set(states))) // self.bytes_per_block))
        self.planes_per_layer = [self.num_planes // count for count in counts.values()]
        self.pages_per_cell = [self.cell_width // spec.kv_width for spec in counts]
        self.groups = tuple(
            KVGroup(block_size * planes * pages, spec.window, spec.chunk, spec.is_cross)
            for spec, planes, pages in zip(
                self.specs, self.planes_per_layer, self.pages_per_cell, strict=True
            )
        )
        self.state_places: list[
            tuple[int, int]
        ] = []  # which block of a state each op uses, and from which byte
        part = offset = 0
        for size in map(_state_bytes, states):
            part, offset = (part, offset) if offset + size <= self.bytes_per_block else (part + 1, 0)
            self.state_places.append((part, offset))
            offset += size
        if states:
            interval = math.lcm(*(group.block_tokens for group in self.groups)) * (part // _STATE_TO_KV + 1)
            self.groups += (KVGroup(interval, window=2, state_blocks=part + 1),)

    @classmethod
    def of(cls, spec: ModelSpec, block_size: int, dtype: torch.dtype) -> Self:
        return cls(spec.attention_layers, block_size, dtype, spec.states)

    @property
    def bytes_per_block(self) -> int:
        return 2 * self.num_planes * self.block_size * self.cell_width * self.dtype.itemsize

    @property
    def blocks_per_token(self) -> float:
        return sum(group.width / group.block_tokens for group in self.groups if not group.is_cross)

    def blocks_to_keep(self, num_tokens: int) -> int:
        """Count the blocks that keep `num_tokens` of text in every layer, with no window freeing any."""
        return sum(group.num_blocks(num_tokens) for group in self.groups if not group.is_cross)


class KVPool:
    def __init__(self, layout: KVLayout, num_blocks: int, device: torch.device) -> None:
        self.layout = layout
        self.block_size = layout.block_size
        self.num_blocks = num_blocks  # and one more, which the padding rows of a CUDA graph write to
        # Left empty: on a CPU, the system then backs a page only when a request first writes to it.
        shape = (2 * layout.num_planes * (num_blocks + 1), layout.block_size * layout.cell_width)
        self.cells = torch.empty(shape, device=device, dtype=layout.dtype)
        # In cells. A plane lies in one piece, unless a state needs its block to.
        plane_stride, block_stride = (1, 2 * layout.num_planes) if layout.states else (num_blocks + 1, 1)
        # Steps that are only timed read a block for each group, and NaN there could derail a router.
        by_block = self.cells.view(1 if layout.states else 2 * layout.num_planes, num_blocks + 1, -1)
        by_block[:, : len(layout.groups)].view(torch.uint8).zero_()
        # By group: a block's pages are `block * page_strides + page_offsets`.
        self.page_strides = [block_stride * pages for pages in layout.pages_per_cell]
        self.page_offsets = [
            (np.arange(planes)[:, None] * plane_stride * pages + np.arange(pages)).ravel()
            for planes, pages in zip(layout.planes_per_layer, layout.pages_per_cell, strict=True)
        ]
        self.layers: list[LayerCache] = []  # for each of the model's attention layers
        num_placed = Counter[int]()
        for spec, shares in layout.layers:
            if shares is not None:
                self.layers.append(self.layers[shares])
                continue
            count = layout.planes_per_layer[group := layout.specs.index(spec)]
            planes = (num_placed[group] * count + first for first in (0, layout.num_planes))
            length = (count - 1) * plane_stride + num_blocks * block_stride + 1
            page = (layout.block_size, spec.num_kv_heads, spec.head_size)
            pages = (self.cells.narrow(0, plane * plane_stride, length).view(-1, *page) for plane in planes)
            self.layers.append(LayerCache(PagedKV(*pages), group))
            num_placed[group] += 1
        self.states: list[PagedState] = []  # for each of its recurrent ops
        for (_, sizes), (part, offset) in zip(layout.states, layout.state_places, strict=True):
            blocks = self.cells.view(num_blocks + 1, -1).view(torch.float32)
            self.states.append(
                PagedState(blocks.narrow(1, offset // 4, math.prod(sizes)).unflatten(1, sizes), part)
            )

    @property
    def scratch_slots(self) -> list[int]:
        """For each group, a slot of the spare block; for recurrent states, the name of none."""
        slots = [self.num_blocks * stride * self.block_size for stride in self.page_strides]
        return slots + [0] * bool(self.states)

    def max_pages(self, group: KVGroup, context_length: int) -> int:
        """Return the most pages of one request in `group`; for cross-attention, of all requests."""
        num_blocks = self.num_blocks if group.is_cross else group.num_blocks(context_length)
        return num_blocks if group.state_blocks else num_blocks * group.block_tokens // self.block_size

    def pages_of(self, group: int, block_ids: Sequence[int]) -> np.ndarray:
        """Expand a group's `block_ids` to their pages: the block table that its layers read."""
        blocks = np.array(block_ids, np.int64)
        if self.layout.groups[group].state_blocks:
            return blocks
        return (blocks[:, None] * self.page_strides[group] + self.page_offsets[group]).ravel()
