"""The C kernels as ops on float32 tensors. Importing this compiles them, if the cache lacks them."""

import ctypes
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.engine.ops import reference, sampling
from despina.engine.ops.cpu.compiler import load_kernels
from despina.engine.ops.cpu.replay import record, recordable
from despina.engine.ops.interface import Activation, AttentionBatch, NormStyle, Ops, PagedKV, Product

_STORAGES = (torch.float32, torch.bfloat16, torch.float16)  # as linear.c numbers them
_SIGMOID_FORMS = {
    "silu": (1.0, 0.0),
    "quick_gelu": (1.702, 0.0),
    "gelu_tanh": (1.5957691216057308, 1.5957691216057308 * 0.044715),
}
_C_TYPES = {"p": ctypes.c_void_p, "l": ctypes.c_long, "i": ctypes.c_int, "f": ctypes.c_float}
_library = load_kernels()


def _bind(name: str, signature: str) -> Any:
    return recordable(ctypes.CFUNCTYPE(None, *(_C_TYPES[letter] for letter in signature))((name, _library)))


_linear = _bind("linear", "lpppplli")
_norm = _bind("norm", "lpppppplllfif")
_activate = _bind("activate", "lppliff")
_rotate_and_store = _bind("rotate_and_store", "lpppppppplllllll")
_attend_decodes = _bind("attend_decodes", "lppppppppllllffp")
_attend_prompts = _bind("attend_prompts", "lppppppppllllffpp")
_top_k_top_p = _bind("top_k_top_p", "lpppppl")


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, style: NormStyle
) -> tuple[Tensor, Tensor]:
    shape = x.shape
    normed = x.new_empty(shape)
    summed = x if residual is None else x.new_empty(shape)
    _norm(
        shape[0],
        normed.data_ptr(),
        summed.data_ptr(),
        x.data_ptr(),
        None if residual is None else residual.data_ptr(),
        weight.data_ptr(),
        None if bias is None else bias.data_ptr(),
        shape[1] if len(shape) == 3 else 1,
        shape[-1],
        x.stride(0),
        *style,
    )
    return normed, summed


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if activation not in _SIGMOID_FORMS:
        return reference.activate(x, activation, gated)
    num_tokens, width = x.shape
    size = width // 2 if gated else width
    output = x.new_empty((num_tokens, size))
    _activate(num_tokens, output.data_ptr(), x.data_ptr(), size, gated, *_SIGMOID_FORMS[activation])
    return output


def rotate_and_store(
    queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, slots: Tensor, cache: PagedKV
) -> Tensor:
    num_tokens, num_heads, head_size = shape = queries.shape
    rotated, cos_sin = queries.new_empty(shape), cos_sin.contiguous()
    _rotate_and_store(
        num_tokens,
        *map(Tensor.data_ptr, (rotated, *cache, queries, keys, values, cos_sin, slots)),
        queries.stride(0),
        keys.stride(0),
        values.stride(0),
        num_heads,
        keys.shape[1],
        head_size,
        cos_sin.shape[1] // 2,
    )
    return rotated


def attend(
    queries: Tensor,
    cache: PagedKV,
    batch: AttentionBatch,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    _, block_size, num_kv_heads, head_size = cache.keys.shape
    output, first = torch.empty_like(queries), batch.num_decodes
    tensors = (output, queries, *cache, batch.key_starts, batch.key_ends, batch.block_ids)
    pointers = list(map(Tensor.data_ptr, tensors))
    sizes = (
        queries.shape[1],
        num_kv_heads,
        head_size,
        block_size,
        scale,
        soft_cap or 0.0,
        None if sinks is None else sinks.data_ptr(),
    )
    _attend_decodes(first, *pointers, batch.table_starts.data_ptr(), *sizes)
    if num_prompts := batch.num_seqs - first:
        tables, query_starts = batch.table_starts[first:], batch.query_starts[first:]
        _attend_prompts(num_prompts, *pointers, tables.data_ptr(), *sizes, query_starts.data_ptr())
    return output


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    tensors = (logits, logits.exp(), logits.new_ones(logits.shape[1]), top_k, top_p)
    _top_k_top_p(len(logits), *map(Tensor.data_ptr, tensors), logits.shape[1])


def _narrowest(weight: Tensor) -> Tensor:
    """Return `weight` in a 16-bit dtype if that is lossless, as for a checkpoint stored in 16 bits."""
    for dtype in _STORAGES[1 : 2 + _library.reads_float16()]:
        if torch.equal((narrow := weight.to(dtype)).float(), weight):
            return narrow
    return weight


def pack_linear(weight: Tensor, bias: Tensor | None) -> Product | None:
    out_size, in_size = weight.shape
    if in_size % 2:
        return None
    width = _library.panel_width()
    narrow = F.pad(_narrowest(weight), (0, 0, 0, -out_size % width))
    # [panels, in_size, width], where bfloat16 pairs the two halves of a panel
    order = (0, 3, 2, 1) if narrow.dtype == torch.bfloat16 else (0, 3, 1, 2)
    panels = narrow.view(-1, 2, width // 2, in_size).permute(order).contiguous()
    padded_bias = None if bias is None else F.pad(bias, (0, -out_size % width))
    storage = _STORAGES.index(panels.dtype)

    def multiply(x: Tensor) -> Tensor:
        if x.shape[-1] != in_size or x.dtype != torch.float32:  # C would read past its end
            raise ValueError(f"expected float32 rows of {in_size}, got {x.dtype} {list(x.shape)}")
        x = x.contiguous()
        output = x.new_empty((*x.shape[:-1], out_size))
        _linear(
            x.numel() // in_size,
            output.data_ptr(),
            x.data_ptr(),
            panels.data_ptr(),
            None if padded_bias is None else padded_bias.data_ptr(),
            in_size,
            out_size,
            storage,
        )
        return output

    return multiply


sample = partial(sampling.sample, mask_tail=top_k_top_p)
NATIVE_OPS = Ops(norm, activate, rotate_and_store, attend, sample, pack_linear, record=record)
