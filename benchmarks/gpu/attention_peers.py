"""Other libraries' attention kernels, on the same inputs as ours.

Each function prepares what a step would prepare once, and returns the call for a layer. That gives its
output in one or more pieces. All these kernels take grouped heads, and align a causal mask bottom right.
"""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.gpu.attention_inputs import BLOCK_SIZE, AttentionInputs, integers, starts_of

PeerCall = Callable[[int], list[Tensor]]


def _flash(
    tensors: tuple[Tensor, ...], starts: tuple[Tensor | None, ...], longest: tuple[int, int], scale: float
) -> Tensor:
    """Call the op under torch's SDPA and `varlen_attn`, whose own arguments vary between versions."""
    options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, "scale": scale}
    return torch.ops.aten._flash_attention_forward.default(*tensors, *starts, *longest, **options)[0]


def torch_varlen(inputs: AttentionInputs) -> PeerCall:
    """Attend in one call, with the sequences end to end."""
    layers = [tuple(map(inputs.contiguous, layer)) for layer in inputs.layers]
    starts = starts_of(inputs.query_counts), starts_of(inputs.key_counts)
    longest = max(inputs.query_counts), max(inputs.key_counts)
    return lambda layer: [_flash((inputs.queries, *layers[layer]), starts, longest, inputs.scale)]


def torch_batched(inputs: AttentionInputs) -> PeerCall:
    """Attend in one call for each run of equal sequences. Only this form splits a short prompt's keys."""
    runs = [(len(list(equal)), *lengths) for lengths, equal in groupby(inputs.sequences)]

    def batches(tokens: Tensor, lengths: list[int]) -> list[Tensor]:
        shapes = [(run[0], length) for run, length in zip(runs, lengths, strict=True)]
        pieces = tokens.split([size * length for size, length in shapes])
        return [piece.unflatten(0, shape) for piece, shape in zip(pieces, shapes, strict=True)]

    queries, key_lengths = batches(inputs.queries, [run[1] for run in runs]), [run[2] for run in runs]
    layers = [[batches(inputs.contiguous(paged), key_lengths) for paged in layer] for layer in inputs.layers]
    return lambda layer: [
        _flash((query, key, value), (None, None), (query.shape[1], key.shape[1]), inputs.scale).flatten(0, 1)
        for query, key, value in zip(queries, *layers[layer], strict=True)
    ]


def vllm_paged(inputs: AttentionInputs) -> PeerCall:
    """Attend through the block tables, with FlashAttention 3 and its plan where supported, else with 2."""
    from vllm import vllm_flash_attn as flash

    key_counts, block_table = integers(inputs.key_counts), pad_sequence(list(inputs.tables), batch_first=True)
    shared = {
        "max_seqlen_q": max(inputs.query_counts),
        "max_seqlen_k": max(inputs.key_counts),
        "cu_seqlens_q": starts_of(inputs.query_counts),
        "causal": True,
    }
    options = {"seqused_k": key_counts, "block_table": block_table, "softmax_scale": inputs.scale}
    options["fa_version"] = 3 if flash.is_fa_version_supported(3) else 2
    if options["fa_version"] == 3:
        options["scheduler_metadata"] = flash.get_scheduler_metadata(
            batch_size=len(inputs.sequences),
            num_heads_q=inputs.heads.num_heads,
            num_heads_kv=inputs.heads.num_kv_heads,
            headdim=inputs.heads.head_size,
            cache_seqlens=key_counts,
            qkv_dtype=inputs.queries.dtype,
            page_size=BLOCK_SIZE,
            **shared,
        )
    return lambda layer: [
        flash.flash_attn_varlen_func(inputs.queries, *inputs.layers[layer], **shared, **options)
    ]


def installed_peers() -> dict[str, Callable[[AttentionInputs], PeerCall]]:
    peers = {"torch flash, batched": torch_batched, "torch flash, varlen": torch_varlen}
    return peers | ({"vLLM flash, paged": vllm_paged} if find_spec("vllm") else {})
