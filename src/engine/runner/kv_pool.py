"""The tensors behind the scheduler's blocks."""

from collections.abc import Sequence

import numpy as np
import torch

from despina.engine.layers.spec import DecoderSpec
from despina.engine.layers.transformer import LayerKV
from despina.engine.ops.interface import PagedKV


def _num_planes(spec: DecoderSpec) -> int:
    return max(spec.num_self_layers, spec.num_cross_layers)


def bytes_per_block(spec: DecoderSpec, block_size: int, dtype: torch.dtype) -> int:
    return 2 * _num_planes(spec) * block_size * spec.local_heads[1] * spec.head_size * dtype.itemsize


def cross_block_size(spec: DecoderSpec, block_size: int) -> int:
    return block_size * (_num_planes(spec) // max(spec.num_cross_layers, 1))


class KVPool:
    """The KV cache. A block is one page in each plane. For text, a plane is a layer.

    A block of cross keys shares its planes out among the cross-attention layers. Where those are few, each
    gets several pages, and none of the block is wasted.
    """

    def __init__(
        self, spec: DecoderSpec, num_blocks: int, block_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.block_size = block_size
        self.scratch_block = num_blocks  # one more, which the padding rows of a CUDA graph write to
        self._share = share = cross_block_size(spec, block_size) // block_size
        self.max_cross_pages = num_blocks * share if spec.num_cross_layers else 0
        # Left empty: on a CPU, the system then backs a page only when a request first writes to it.
        shape = (_num_planes(spec), num_blocks + 1, block_size, spec.local_heads[1], spec.head_size)
        self.keys, self.values = (torch.empty(shape, device=device, dtype=dtype) for _ in range(2))
        text = map(PagedKV, self.keys, self.values)
        cross = (
            PagedKV(*(part.flatten(0, 1) for part in planes))
            for planes in zip(self.keys.split(share), self.values.split(share), strict=True)
        )
        self.layers = [
            LayerKV(None, next(cross))
            if index in spec.gated_cross_layers
            else LayerKV(next(text), next(cross) if spec.cross_attention_in_each_layer else None)
            for index in range(spec.num_layers)
        ]

    def cross_pages(self, block_ids: Sequence[int]) -> np.ndarray:
        """Expand `block_ids` to their pages: the block table that a cross-attention layer reads."""
        plane_starts = np.arange(self._share) * (self.scratch_block + 1)
        return (np.array(block_ids, np.int64)[:, None] + plane_starts).ravel()
