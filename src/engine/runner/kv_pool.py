"""The tensors behind the scheduler's blocks."""

import torch

from despina.engine.models.spec import DecoderSpec
from despina.engine.ops.interface import PagedKV


def bytes_per_block(spec: DecoderSpec, block_size: int, dtype: torch.dtype) -> int:
    return 2 * spec.num_layers * block_size * spec.num_kv_heads * spec.head_size * dtype.itemsize


class KVPool:
    def __init__(
        self, spec: DecoderSpec, num_blocks: int, block_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.block_size = block_size
        self.scratch_block = num_blocks  # one more, which the padding rows of a CUDA graph write to
        # Left empty: on a CPU, the system then backs a page only when a request first writes to it.
        shape = (spec.num_layers, num_blocks + 1, block_size, spec.num_kv_heads, spec.head_size)
        keys, values = (torch.empty(shape, device=device, dtype=dtype) for _ in range(2))
        self.layers = [PagedKV(*pair) for pair in zip(keys, values, strict=True)]
