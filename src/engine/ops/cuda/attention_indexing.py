"""Where a work item's heads and keys lie. The kernels in Triton and in Gluon both call these."""

import triton
import triton.language as tl

from despina.engine.ops.cuda import attention_plan

LOG2_E = tl.constexpr(1.4426950408889634)
ROW_SIZE = tl.constexpr(attention_plan.ROW_SIZE)


@triton.jit
def heads_of(rows: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Return each row's query head, counted from the first head of the tile's first token."""
    tokens = rows // GROUP
    first_in_group = (tokens * KV_HEADS + kv_head) * GROUP
    return first_in_group + rows % GROUP


@triton.jit
def look_up(table: tl.tensor, indices: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Load the blocks that hold the keys `indices`. Unsigned division by a power of two is one shift."""
    entries = (indices.to(tl.uint32) // BLOCK_SIZE).to(tl.int32)
    blocks = tl.load(table + entries, mask=indices < end, other=0)
    return blocks.to(tl.uint32)


@triton.jit
def slots_of(blocks: tl.tensor, indices: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Return the slots of the keys `indices` in `blocks`, in 64 bits, which offsets into the pool need."""
    first_slots = blocks * BLOCK_SIZE
    offsets = indices.to(tl.uint32) % BLOCK_SIZE
    return (first_slots + offsets).to(tl.int64)


@triton.jit
def is_visible(starts: tl.tensor, ends: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Tell for each row which of the keys `indices` lie between its start and its end."""
    lengths = tl.maximum(ends - starts, 0)
    distances = indices[None, :] - starts[:, None]
    # They are compared without signs, so that one comparison checks both ends.
    distances = distances.to(tl.uint32)
    limits = lengths[:, None].to(tl.uint32)
    return distances < limits
