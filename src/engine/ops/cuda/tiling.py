"""The attention kernel's tile sizes and pipeline stages, for each GPU architecture."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    num_processors: int


@cache
def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


class Tiling(NamedTuple):
    rows: int  # (query token, head of the group) pairs
    keys: int
    num_warps: int
    num_stages: int
    programs_per_processor: int  # that a launch needs to keep the GPU busy


# (decodes, prompts) for heads of up to 128 dimensions, then for wider ones. Each is the largest that
# compiles without spills and fits the shared memory. Three stages give two buffers for K and for V, or three
# where the matrix instructions read shared memory themselves.
_WITH_99_KIB = (  # sm_86, sm_89 and sm_120, and any that is not listed
    (Tiling(16, 32, 4, 3, 4), Tiling(128, 32, 8, 3, 2)),
    (Tiling(16, 16, 4, 3, 4), Tiling(64, 16, 4, 3, 2)),
)
_BY_ARCHITECTURE = {
    80: (
        (Tiling(16, 64, 4, 3, 4), Tiling(128, 64, 8, 3, 2)),
        (Tiling(16, 32, 4, 3, 4), Tiling(64, 32, 4, 3, 2)),
    ),
    90: (
        (Tiling(16, 64, 4, 3, 3), Tiling(128, 128, 8, 3, 2)),
        (Tiling(16, 32, 4, 3, 3), Tiling(128, 32, 8, 3, 2)),
    ),
    100: (
        (Tiling(16, 64, 4, 3, 3), Tiling(128, 64, 8, 3, 2)),
        (Tiling(16, 32, 4, 3, 3), Tiling(128, 32, 8, 3, 2)),
    ),
}
# Triton uses no tensor cores before sm_80, and exact float32 cannot use them.
_WITHOUT_TENSOR_CORES = (
    (Tiling(16, 32, 8, 3, 4), Tiling(64, 16, 8, 3, 2)),
    (Tiling(16, 16, 8, 3, 4), Tiling(16, 16, 8, 3, 2)),
)


def head_parts(head_size: int) -> tuple[int, int]:
    """Cover a head with two powers of two: 80 is 64 + 16, where padding to 128 would waste over a third."""
    padded = max(16, triton.next_power_of_2(head_size))
    tail = max(16, triton.next_power_of_2(head_size - padded // 2))
    return (padded // 2, tail) if tail < padded // 2 else (padded, 0)


def tilings(capability: int, head_size: int, dtype: torch.dtype, group_size: int) -> tuple[Tiling, Tiling]:
    """Choose the tiling for sequences with a few queries (decodes), and that for longer ones (prompts)."""
    width = sum(head_parts(head_size))
    if capability < 80 or dtype == torch.float32 or width > 256:
        table = _WITHOUT_TENSOR_CORES
    else:
        table = _BY_ARCHITECTURE.get(capability, _WITH_99_KIB)
    least_rows = triton.next_power_of_2(group_size)  # a tile holds whole tokens
    decode, prompt = (tiling._replace(rows=max(tiling.rows, least_rows)) for tiling in table[width > 128])
    return decode, prompt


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
    return OverlappedTiling(keys=64, buffers=3 if width <= 192 else 2)
