"""The one call of `attend_prompts` in attention.c. Its arguments are in the order of that function's."""

from torch import Tensor

from despina.engine.ops.cpu.bindings import NO_BIAS, Kernels
from despina.engine.ops.cpu.packing import STORAGES
from despina.engine.ops.interface import AttentionBatch, PagedKV, RelativeBias


def bias_arguments(bias: RelativeBias | None) -> tuple[int | None, int | None, int]:
    """Return what both attention kernels take for a relative bias: its table, positions and reach."""
    if bias is None:
        return NO_BIAS
    return bias.table.data_ptr(), bias.positions.data_ptr(), bias.reach


def attend_prompts(
    kernels: Kernels,
    output: Tensor,
    queries: Tensor,
    cache: PagedKV,
    batch: AttentionBatch,
    scale: float,
    *,
    first_sequence: int,
    rows_block_size: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    bias: RelativeBias | None = None,
    log_sums: Tensor | None = None,
) -> None:
    """Write the attention of the sequences from `first_sequence` on into `output`.

    With a `rows_block_size`, `cache` is no pool but a projection's views [tokens, heads, head_size], whose
    rows the block tables count in blocks of that size.
    """
    _, num_heads, head_size = queries.shape
    num_kv_heads = cache.keys.shape[-2]
    if rows_block_size:
        block_size = rows_block_size
        kv_stride = cache.keys.stride(0)
    else:
        block_size = cache.keys.shape[1]
        kv_stride = num_kv_heads * head_size
    kernels.attend_prompts(
        batch.num_seqs - first_sequence,
        output.data_ptr(),
        queries.data_ptr(),
        cache.keys.data_ptr(),
        cache.values.data_ptr(),
        batch.key_starts.data_ptr(),
        batch.key_ends.data_ptr(),
        batch.block_ids.data_ptr(),
        batch.table_starts[first_sequence:].data_ptr(),
        num_heads,
        num_kv_heads,
        head_size,
        block_size,
        scale,
        soft_cap or 0.0,
        None if sinks is None else sinks.data_ptr(),
        STORAGES.index(cache.keys.dtype),
        *bias_arguments(bias),
        batch.query_starts[first_sequence:].data_ptr(),
        queries.stride(0),
        kv_stride,
        None if log_sums is None else log_sums.data_ptr(),
        batch.are_whole,
    )
