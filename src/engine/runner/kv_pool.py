"""The tensors behind the scheduler's blocks, and how the KV groups share them."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from despina.engine.layers.spec import AttentionLayer
from despina.engine.layers.transformer import LayerCache
from despina.engine.ops.interface import PagedKV
from despina.engine.scheduler.limits import KVGroup


class KVLayout:
    """Sorts layers into groups, and divides a block among each group's layers.

    The pool is a stack of planes, one for each layer of the largest group, and a block is one cell in each
    plane. A smaller group gives each of its layers several planes, and a layer with narrower KV fits several
    pages in a cell. Either way, that group's block holds more tokens.
    """

    def __init__(self, layers: Sequence[AttentionLayer], block_size: int) -> None:
        self.layers, self.block_size = layers, block_size
        counts = Counter(layer.spec for layer in layers if layer.shares is None)
        self.specs = list(counts)  # of the groups
        self.num_planes = max(counts.values())
        self.cell_width = math.lcm(*(spec.kv_width for spec in counts))
        self.planes_per_layer = [self.num_planes // count for count in counts.values()]
        self.pages_per_cell = [self.cell_width // spec.kv_width for spec in counts]
        self.groups = tuple(
            KVGroup(block_size * planes * pages, spec.window, spec.chunk, spec.is_cross)
            for spec, planes, pages in zip(
                self.specs, self.planes_per_layer, self.pages_per_cell, strict=True
            )
        )

    def bytes_per_block(self, dtype: torch.dtype) -> int:
        return 2 * self.num_planes * self.block_size * self.cell_width * dtype.itemsize

    def blocks_to_keep(self, num_tokens: int) -> int:
        """Count the blocks that keep `num_tokens` of text in every layer, with no window freeing any."""
        return sum(group.num_blocks(num_tokens) for group in self.groups if not group.is_cross)


class KVPool:
    def __init__(self, layout: KVLayout, num_blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        self.layout, self.block_size = layout, layout.block_size
        self.num_blocks = num_blocks  # and one more, which the padding rows of a CUDA graph write to
        # Left empty: on a CPU, the system then backs a page only when a request first writes to it.
        shape = (layout.num_planes, num_blocks + 1, layout.block_size * layout.cell_width)
        self.keys, self.values = (torch.empty(shape, device=device, dtype=dtype) for _ in range(2))
        # By group: a block's pages are `block * pages_per_cell + page_offsets`.
        self.page_offsets = [
            (np.arange(planes)[:, None] * (num_blocks + 1) * pages + np.arange(pages)).ravel()
            for planes, pages in zip(layout.planes_per_layer, layout.pages_per_cell, strict=True)
        ]
        self.layers: list[LayerCache] = []  # for each of the model's attention layers
        num_placed = Counter[int]()
        for spec, shares in layout.layers:
            if shares is not None:
                self.layers.append(self.layers[shares])
                continue
            count = layout.planes_per_layer[group := layout.specs.index(spec)]
            planes = slice(num_placed[group] * count, (num_placed[group] + 1) * count)
            num_placed[group] += 1
            page = (layout.block_size, spec.num_kv_heads, spec.head_size)
            pages = PagedKV(self.keys[planes].view(-1, *page), self.values[planes].view(-1, *page))
            self.layers.append(LayerCache(pages, group))

    @property
    def scratch_slots(self) -> list[int]:
        """For each group, a slot of the spare block."""
        return [self.num_blocks * pages * self.block_size for pages in self.layout.pages_per_cell]

    def max_pages(self, group: KVGroup, context_length: int) -> int:
        """Return the most pages of one request in `group`; for cross-attention, of all requests."""
        num_blocks = self.num_blocks if group.is_cross else group.num_blocks(context_length)
        return num_blocks * group.block_tokens // self.block_size

    def pages_of(self, group: int, block_ids: Sequence[int]) -> np.ndarray:
        """Expand a group's `block_ids` to their pages: the block table that its layers read."""
        firsts = np.array(block_ids, np.int64) * self.layout.pages_per_cell[group]
        return (firsts[:, None] + self.page_offsets[group]).ravel()
