"""Where a work item's heads and keys lie. The kernels in Triton and in Gluon both call these."""

import triton
import triton.language as tl

from despina.engine.ops.cuda import attention_plan

LOG2_E = tl.constexpr(1.4426950408889634)
ROW_SIZE = tl.constexpr(attention_plan.ROW_SIZE)


@triton.jit
def heads_of(rows: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr) -> tl.tensor:
    """Number each row's query head, from the first of the tile's first token."""
    return (rows // GROUP * KV_HEADS + kv_head) * GROUP + rows % GROUP


@triton.jit
def look_up(table: tl.tensor, indices: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Load the blocks that hold the keys `indices`. Unsigned division by a power of two is one shift."""
    entries = (indices.to(tl.uint32) // BLOCK_SIZE).to(tl.int32)
    return tl.load(table + entries, mask=indices < end, other=0).to(tl.uint32)


@triton.jit
def slots_of(blocks: tl.tensor, indices: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Return the slots of the keys `indices` in `blocks`, in 64 bits, which offsets into the pool need."""
    return (blocks * BLOCK_SIZE + indices.to(tl.uint32) % BLOCK_SIZE).to(tl.int64)


@triton.jit
def is_visible(starts: tl.tensor, ends: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Tell for each row which of the keys `indices` lie between its start and its end."""
    lengths = tl.maximum(ends - starts, 0)
    # Unsigned, so that one comparison checks both ends.
    return (indices[None, :] - starts[:, None]).to(tl.uint32) < lengths[:, None].to(tl.uint32)
