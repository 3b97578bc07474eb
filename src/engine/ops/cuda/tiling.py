"""The attention kernel's tile sizes and pipeline stages, for each GPU architecture."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Gpu(NamedTuple):
    """What the tilings need to know of a GPU."""

    capability: int  # 90 for sm_90
    num_processors: int


@cache
def gpu_of(device: torch.device) -> Gpu:
    """Ask CUDA about `device`, once."""
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    return Gpu(capability, properties.multi_processor_count)


class Tiling(NamedTuple):
    """How one launch of the attention kernel is tiled."""

    rows: int  # (query token, head of the group) pairs
    keys: int
    num_warps: int
    programs_per_processor: int = 2  # that a launch needs to keep the GPU busy
    # Three stages give two buffers for K and for V, or three where the matrix instructions read shared
    # memory themselves.
    num_stages: int = 3


class _Tilings(NamedTuple):
    """One architecture's tilings. Each is the largest that has no spills and fits the shared memory."""

    decodes: Tiling
    prompts: Tiling
    wide_decodes: Tiling  # for heads of over 128 dimensions
    wide_prompts: Tiling


_WITH_99_KIB = _Tilings(  # sm_86, sm_89 and sm_120, and any that is not listed
    decodes=Tiling(rows=16, keys=32, num_warps=4, programs_per_processor=4),
    prompts=Tiling(rows=128, keys=32, num_warps=8),
    wide_decodes=Tiling(rows=16, keys=16, num_warps=4, programs_per_processor=4),
    wide_prompts=Tiling(rows=64, keys=16, num_warps=4),
)
_BY_ARCHITECTURE = {
    80: _Tilings(
        decodes=Tiling(rows=16, keys=64, num_warps=4, programs_per_processor=4),
        prompts=Tiling(rows=128, keys=64, num_warps=8),
        wide_decodes=Tiling(rows=16, keys=32, num_warps=4, programs_per_processor=4),
        wide_prompts=Tiling(rows=64, keys=32, num_warps=4),
    ),
    90: _Tilings(
        decodes=Tiling(rows=16, keys=64, num_warps=4, programs_per_processor=3),
        prompts=Tiling(rows=128, keys=128, num_warps=8),
        wide_decodes=Tiling(rows=16, keys=32, num_warps=4, programs_per_processor=3),
        wide_prompts=Tiling(rows=128, keys=32, num_warps=8),
    ),
    100: _Tilings(
        decodes=Tiling(rows=16, keys=64, num_warps=4, programs_per_processor=3),
        prompts=Tiling(rows=128, keys=64, num_warps=8),
        wide_decodes=Tiling(rows=16, keys=32, num_warps=4, programs_per_processor=3),
        wide_prompts=Tiling(rows=128, keys=32, num_warps=8),
    ),
}
# Triton uses no tensor cores before sm_80, and exact float32 cannot use them.
_WITHOUT_TENSOR_CORES = _Tilings(
    decodes=Tiling(rows=16, keys=32, num_warps=8, programs_per_processor=4),
    prompts=Tiling(rows=64, keys=16, num_warps=8),
    wide_decodes=Tiling(rows=16, keys=16, num_warps=8, programs_per_processor=4),
    wide_prompts=Tiling(rows=16, keys=16, num_warps=8),
)


def padded_width(size: int) -> int:
    """Return the width of a tile that holds `size` dimensions, and that a product can take."""
    return max(16, triton.next_power_of_2(size))


def head_parts(head_size: int) -> tuple[int, int]:
    """Cover a head with two powers of two: 80 is 64 + 16, where padding to 128 would waste over a third."""
    padded = padded_width(head_size)
    half = padded // 2
    tail = padded_width(head_size - half)
    if tail < half:
        return half, tail
    return padded, 0


def _for_whole_tokens(tiling: Tiling, group_size: int) -> Tiling:
    """Give `tiling` at least the rows for all the heads of one token's group."""
    least_rows = triton.next_power_of_2(group_size)
    return tiling._replace(rows=max(tiling.rows, least_rows))


def tilings(capability: int, head_size: int, dtype: torch.dtype, group_size: int) -> tuple[Tiling, Tiling]:
    """Choose the tiling for sequences with a few queries (decodes), and that for longer ones (prompts)."""
    width = sum(head_parts(head_size))
    if capability < 80 or dtype == torch.float32 or width > 256:
        table = _WITHOUT_TENSOR_CORES
    else:
        table = _BY_ARCHITECTURE.get(capability, _WITH_99_KIB)
    if width > 128:
        decodes = table.wide_decodes
        prompts = table.wide_prompts
    else:
        decodes = table.decodes
        prompts = table.prompts
    return _for_whole_tokens(decodes, group_size), _for_whole_tokens(prompts, group_size)


class OverlappedTiling(NamedTuple):
    """For the prompt kernel that overlaps its softmax. Its rows and warps are the plan's."""

    keys: int
    buffers: int  # for keys, and as many for values


def can_overlap(capability: int, dtype: torch.dtype) -> bool:
    """Say whether this GPU has the asynchronous products in `dtype` that the overlapped kernel needs."""
    return capability == 90 and dtype != torch.float32


@cache
def overlapped_tiling(head_size: int, kv_dtype: torch.dtype, group_size: int) -> OverlappedTiling | None:
    """Choose that kernel's tiling: the largest that fits. Return None if it cannot take these heads."""
    width = sum(head_parts(head_size))
    can_copy = head_size * kv_dtype.itemsize % 4 == 0  # an asynchronous copy takes at least four bytes
    if width > 256 or group_size > 128 or not can_copy:
        return None
    if width <= 128:
        return OverlappedTiling(keys=128, buffers=3)
    if width <= 192:
        return OverlappedTiling(keys=64, buffers=3)
    return OverlappedTiling(keys=64, buffers=2)
