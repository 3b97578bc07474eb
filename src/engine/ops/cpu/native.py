"""The C kernels as ops on float32 tensors. Importing this compiles them, if the cache lacks them."""

import ctypes
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from despina.engine.ops import reference, sampling
from despina.engine.ops.cpu.compiler import load_kernels
from despina.engine.ops.cpu.packing import STORAGES, PackedMatrix
from despina.engine.ops.cpu.replay import record, recordable
from despina.engine.ops.interface import (
    Activation,
    AttentionBatch,
    ExpertWeights,
    Gate,
    NormStyle,
    Ops,
    PagedKV,
    PagedState,
    Product,
    Router,
    StateBatch,
)
from despina.engine.ops.quantized_weight import QuantizedWeight

_SIGMOID_FORMS = {
    "silu": (1.0, 0.0),
    "quick_gelu": (1.702, 0.0),
    "gelu_tanh": (1.5957691216057308, 1.5957691216057308 * 0.044715),
}
_OTHER_FORMS = ("gelu", "relu", "relu2")  # as vectors.h numbers them
_SPARE_ROWS = 15  # as in matrix.h
_STRIP = 64  # as in linear.c
_C_TYPES = {"p": ctypes.c_void_p, "l": ctypes.c_long, "i": ctypes.c_int, "f": ctypes.c_float}
_library = load_kernels()


def _bind(name: str, signature: str) -> Any:
    return recordable(ctypes.CFUNCTYPE(None, *(_C_TYPES[letter] for letter in signature))((name, _library)))


_replay = ctypes.CFUNCTYPE(None, *(_C_TYPES[letter] for letter in "lpl"))(("replay", _library))
_linear = _bind("linear", "lppp")
_mlp = _bind("mlp", "lpppppiiff")
_look_up = _bind("look_up", "lppp")
_norm = _bind("norm", "lpppppplllfif")
_activate = _bind("activate", "lppliff")
_rotary_table = _bind("rotary_table", "lppplf")
_rotate_and_store = _bind("rotate_and_store", "lppppppppllllllli")
_attend_decodes = _bind("attend_decodes", "lppppppppllllffpi")
_attend_prompts = _bind("attend_prompts", "lppppppppllllffpip")
_top_k_top_p = _bind("top_k_top_p", "lpppppl")
_route = _bind("route", "lpppplliillf")
_experts = _bind("experts", "lppppppppllliiffff")
_convolve = _bind("convolve", "lpppppppppplpllli")
_scan = _bind("scan", "lpppppppppppplpllllllli")


def _pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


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
        _pointer(residual),
        weight.data_ptr(),
        _pointer(bias),
        shape[1] if len(shape) == 3 else 1,
        shape[-1],
        x.stride(0),
        *style,
    )
    return normed, summed


def _form_of(activation: Activation) -> tuple[int, float, float]:
    """Return the arguments `form`, `linear` and `cubic` of `activate_values`, in vectors.h."""
    if activation in _SIGMOID_FORMS:
        return 0, *_SIGMOID_FORMS[activation]
    return 1 + _OTHER_FORMS.index(activation), 0.0, 0.0


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if activation not in _SIGMOID_FORMS:
        return reference.activate(x, activation, gated)
    num_tokens, width = x.shape
    size = width // 2 if gated else width
    output = x.new_empty((num_tokens, size))
    _activate(num_tokens, output.data_ptr(), x.data_ptr(), size, gated, *_SIGMOID_FORMS[activation])
    return output


def rotary_table(positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    positions = positions.int().contiguous()
    cos_sin = frequencies.new_empty((len(positions), 2 * len(frequencies)))
    pointers = map(Tensor.data_ptr, (cos_sin, positions, frequencies))
    _rotary_table(len(positions), *pointers, len(frequencies), amplitude)
    return cos_sin


def rotate_and_store(
    queries: Tensor, keys: Tensor, values: Tensor, cos_sin: Tensor, slots: Tensor, cache: PagedKV
) -> Tensor:
    num_tokens, num_heads, head_size = shape = queries.shape
    rotated = queries.new_empty(shape)
    cos_sin = cos_sin.contiguous()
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
        STORAGES.index(cache.keys.dtype),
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
    output = torch.empty_like(queries)
    first = batch.num_decodes
    tensors = (output, queries, *cache, batch.key_starts, batch.key_ends, batch.block_ids)
    pointers = list(map(Tensor.data_ptr, tensors))
    sizes = (
        queries.shape[1],
        num_kv_heads,
        head_size,
        block_size,
        scale,
        soft_cap or 0.0,
        _pointer(sinks),
        STORAGES.index(cache.keys.dtype),
    )
    _attend_decodes(first, *pointers, batch.table_starts.data_ptr(), *sizes)
    if num_prompts := batch.num_seqs - first:
        tables = batch.table_starts[first:]
        query_starts = batch.query_starts[first:]
        _attend_prompts(num_prompts, *pointers, tables.data_ptr(), *sizes, query_starts.data_ptr())
    return output


def top_k_top_p(logits: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    tensors = (logits, logits.exp(), logits.new_ones(logits.shape[1]), top_k, top_p)
    _top_k_top_p(len(logits), *map(Tensor.data_ptr, tensors), logits.shape[1])


def route(logits: Tensor, bias: Tensor | None, router: Router) -> tuple[Tensor, Tensor]:
    shape = (len(logits), router.top_k)
    ids = logits.new_empty(shape, dtype=torch.int32)
    scores = logits.new_empty(shape)
    _route(len(logits), *map(_pointer, (ids, scores, logits, bias)), *router)
    return ids, scores


def experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    gate: Gate,
    first_expert: int,
) -> Tensor:
    output = torch.empty_like(x)
    rows, inner = (x.new_empty(ids.numel() + _SPARE_ROWS, one.weight.out_size) for one in (down, up))
    form, linear, cubic = _form_of(gate.activation)
    _experts(
        len(x),
        *map(_pointer, (output, rows, inner, x, ids, scores)),
        *(
            ctypes.addressof(up.weight),
            ctypes.addressof(down.weight),
            ids.shape[1],
            first_expert,
            up.count_held,
        ),
        *(form, gate.gated, gate.limit, gate.up_offset, linear, cubic),
    )
    return output


def _state_arguments(state: PagedState, batch: StateBatch) -> list[int | None]:
    pointers = map(_pointer, (*batch[:5], batch.block_ids[state.part :]))
    return [*pointers, state.blocks.stride(0), state.blocks.data_ptr()]


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: PagedState, batch: StateBatch
) -> Tensor:
    output = x.new_empty(x.shape)
    pointers = map(_pointer, (output, x, weight, bias))
    _convolve(
        len(batch.lengths), *pointers, *_state_arguments(state, batch), x.stride(0), *weight.shape, silu
    )
    return output


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    rates: Tensor,
    is_delta: bool,
    state: PagedState,
    batch: StateBatch,
) -> Tensor:
    output = values.new_empty(values.shape)
    _scan(
        len(batch.lengths),
        *map(_pointer, (output, queries, keys, values, log_decays, rates)),
        *_state_arguments(state, batch),
        *(
            queries.stride(0),
            keys.stride(0),
            values.stride(0),
            keys.shape[1],
            *state.blocks.shape[1:],
            is_delta,
        ),
    )
    return output


def pack_experts(weights: ExpertWeights, in_bfloat16: bool = False) -> ExpertWeights:
    return ExpertWeights(PackedMatrix(_library, *weights, in_bfloat16), None, weights.count_held)


class PackedProduct:
    def __init__(
        self, weight: Tensor | QuantizedWeight, bias: Tensor | None, in_bfloat16: bool = False
    ) -> None:
        self._matrix = PackedMatrix(_library, weight, bias, 1, in_bfloat16)
        self._address, (self._out_size, self._in_size) = ctypes.addressof(self._matrix), weight.shape
        self._form = self._matrix.form

    def __call__(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        output = x.new_empty((*x.shape[:-1], self._out_size))
        _linear(x.numel() // self._in_size, output.data_ptr(), x.data_ptr(), self._address)
        return output

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self._in_size or x.dtype != torch.float32:  # C would read past its end
            raise ValueError(f"expected float32 rows of {self._in_size}, got {x.dtype} {list(x.shape)}")
        return x.contiguous()

    def look_up(self, ids: Tensor) -> Tensor:
        """Return these rows of a matrix that is dense, or int8 with a scale for each row."""
        ids = ids.int().contiguous()
        output = ids.new_empty((len(ids), self._in_size), dtype=torch.float32)
        _look_up(len(ids), output.data_ptr(), ids.data_ptr(), self._address)
        return output


def gains_by_fusion(width: int) -> bool:
    """Say whether an MLP of this `width` has enough strips for the threads to share."""
    return width >= _STRIP * max(2, torch.get_num_threads())


def mlp_obstacle(up: Any, down: Any, gated: bool, rest: Any) -> str | None:
    """Say why `fused_mlp` cannot take these products. Return None if it can."""
    if not (isinstance(up, PackedProduct) and isinstance(down, PackedProduct)):
        return "their matrices are not each one packed product"
    if rest is not None and not (isinstance(rest, PackedProduct) and rest._form == up._form):
        return "the gate and the rest are not quantised alike"  # they share their rounded inputs
    if down._in_size % _STRIP:
        return f"their width is not a multiple of {_STRIP}"
    if up._out_size != down._in_size << (gated and rest is None):
        return "their matrices differ in width"
    return None


def fused_mlp(
    x: Tensor, up: Any, down: Any, activation: Activation, gated: bool, rest: Any = None
) -> Tensor | None:
    if mlp_obstacle(up, down, gated, rest):
        return None
    if down._in_size < _STRIP * torch.get_num_threads():  # some threads would have no strip
        return None
    x = up._checked(x)
    output = x.new_empty((*x.shape[:-1], down._out_size))
    pointers = (output.data_ptr(), x.data_ptr(), up._address, rest and rest._address, down._address)
    form, linear, cubic = _form_of(activation)
    _mlp(x.numel() // up._in_size, *pointers, form, gated, linear, cubic)
    return output


def pack_linear(weight: Tensor, bias: Tensor | None, in_bfloat16: bool = False) -> Product | None:
    return None if weight.shape[1] % 2 else PackedProduct(weight, bias, in_bfloat16)


sample = partial(sampling.sample, mask_tail=top_k_top_p)
NATIVE_OPS = Ops(
    *(norm, activate, rotate_and_store, attend, sample, route, experts, convolve, scan, PackedProduct),
    pack_linear=pack_linear,
    fused_mlp=fused_mlp,
    rotary_table=rotary_table,
    pack_experts=pack_experts,
    record=partial(record, _replay),
)
BFLOAT16_OPS = replace(
    NATIVE_OPS,
    pack_linear=partial(pack_linear, in_bfloat16=True),
    pack_experts=partial(pack_experts, in_bfloat16=True),
    precision=torch.bfloat16,
)
HAS_BFLOAT16 = bool(_library.multiplies_bfloat16())
