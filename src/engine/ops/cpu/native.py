"""The C kernels as ops on float32 tensors. Importing this compiles them, if the cache lacks them.

`interface.py` says what each op does. The arguments of a kernel are in the order of its C function's.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.engine.ops.cpu import indexer, rounding, unpacked
from despina.engine.ops.cpu.bindings import Kernels
from despina.engine.ops.cpu.compiler import load_kernels
from despina.engine.ops.cpu.latent import LatentKernels
from despina.engine.ops.cpu.packing import STORAGES, PackedMatrix
from despina.engine.ops.cpu.prompt_attention import attend_prompts, bias_arguments
from despina.engine.ops.cpu.replay import record
from despina.engine.ops.interface import (
    NO_NORMS,
    Activation,
    AttentionBatch,
    DeltaGates,
    ExpertWeights,
    Gate,
    HeadNorms,
    NormStyle,
    Ops,
    PagedKV,
    PagedState,
    Product,
    RelativeBias,
    Router,
    Sandwich,
    StateBatch,
    Upload,
)
from despina.engine.ops.quantized_weight import QuantizedWeight


class _ActivationForm(NamedTuple):
    """An activation as `activate_values` in vectors.h takes it."""

    number: int
    # The sigmoid form is x * sigmoid(linear * x + cubic * x^3).
    linear: float = 0.0
    cubic: float = 0.0


_SIGMOID = 0
_GELU_FACTOR = 1.5957691216057308  # 2 sqrt(2 / pi)
_ACTIVATION_FORMS: dict[Activation, _ActivationForm] = {
    "silu": _ActivationForm(_SIGMOID, linear=1.0),
    "quick_gelu": _ActivationForm(_SIGMOID, linear=1.702),
    "gelu_tanh": _ActivationForm(_SIGMOID, linear=_GELU_FACTOR, cubic=_GELU_FACTOR * 0.044715),
    "gelu": _ActivationForm(1),
    "relu": _ActivationForm(2),
    "relu2": _ActivationForm(3),
}
_SPARE_ROWS = 15  # as in matrix.h
_SPARE_COLUMNS = 32  # the most that its `spread_stride` adds
_STRIP = 64  # MIN_STRIP in linear.c

_kernels = Kernels(load_kernels())
_latent = LatentKernels(_kernels)
round_weights = partial(rounding.round_weights, _kernels)


def _pointer(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, style: NormStyle
) -> tuple[Tensor, Tensor]:
    """Add the residual and normalise, in one pass."""
    shape = x.shape
    num_heads = shape[1] if len(shape) == 3 else 1
    normed = x.new_empty(shape)
    summed = x if residual is None else x.new_empty(shape)
    _kernels.norm(
        shape[0],
        normed.data_ptr(),
        summed.data_ptr(),
        x.data_ptr(),
        _pointer(residual),
        weight.data_ptr(),
        _pointer(bias),
        num_heads,
        shape[-1],
        x.stride(0),
        style.eps,
        style.centred,
        style.weight_offset,
    )
    return normed, summed


def _pointers(tensors: Sequence[Tensor], count: int) -> list[int | None]:
    """Return `count` pointers: those of `tensors`, and then null ones."""
    unused = [None] * (count - len(tensors))
    return [*map(_pointer, tensors), *unused]


def sandwich_norm(
    outputs: Sequence[Tensor], residual: Tensor, sandwich: Sandwich
) -> tuple[list[Tensor], Tensor]:
    """Normalise a block's outputs, add them to the residual, and normalise that, in one pass."""
    num_tokens, size = residual.shape
    total = torch.empty_like(residual)
    normed = [torch.empty_like(residual) for _ in sandwich.before]
    _kernels.sandwich_norm(
        num_tokens,
        total.data_ptr(),
        residual.data_ptr(),
        sandwich.after.data_ptr(),
        _pointer(sandwich.scale),
        *_pointers(outputs, 2),
        *_pointers(sandwich.branches, 2),
        *_pointers(normed, 3),
        *_pointers(sandwich.before, 3),
        size,
        sandwich.eps,
    )
    return normed, total


def activate(x: Tensor, activation: Activation, gated: bool, rest: Tensor | None = None) -> Tensor:
    """Apply an activation, and multiply by the `rest` if it is gated."""
    form, linear, cubic = _ACTIVATION_FORMS[activation]
    if gated and rest is None:
        x, rest = x.chunk(2, dim=1)
    num_tokens, size = x.shape
    strides = (x.stride(0), 0 if rest is None else rest.stride(0))
    output = x.new_empty((num_tokens, size))
    _kernels.activate(
        num_tokens, output.data_ptr(), x.data_ptr(), _pointer(rest), size, *strides, linear, cubic, form
    )
    return output


def rotary_table(positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
    """Return the cosines and then the sines of each position's angles, times `amplitude`."""
    positions = positions.int().contiguous()
    num_tokens = len(positions)
    num_pairs = len(frequencies)
    cos_sin = frequencies.new_empty((num_tokens, 2 * num_pairs))
    _kernels.rotary_table(
        num_tokens, cos_sin.data_ptr(), positions.data_ptr(), frequencies.data_ptr(), num_pairs, amplitude
    )
    return cos_sin


def rotate_and_store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: Tensor,
    slots: Tensor,
    cache: PagedKV,
    norms: HeadNorms = NO_NORMS,
    kv_scales: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    """Normalise and rotate the heads, and write the keys and the values to the pool, in one pass."""
    shape = queries.shape
    num_tokens, num_heads, head_size = shape
    num_kv_heads = keys.shape[1]
    num_pairs = cos_sin.shape[1] // 2
    key_scale, value_scale = kv_scales
    rotated = queries.new_empty(shape)
    cos_sin = cos_sin.contiguous()
    _kernels.rotate_and_store(
        num_tokens,
        rotated.data_ptr(),
        cache.keys.data_ptr(),
        cache.values.data_ptr(),
        queries.data_ptr(),
        keys.data_ptr(),
        values.data_ptr(),
        cos_sin.data_ptr(),
        slots.data_ptr(),
        _pointer(norms.query),
        _pointer(norms.key),
        _pointer(norms.value),
        queries.stride(0),
        queries.stride(1),
        keys.stride(0),
        values.stride(0),
        num_heads,
        num_kv_heads,
        head_size,
        num_pairs,
        STORAGES.index(cache.keys.dtype),
        norms.style.weight_offset,
        norms.style.eps,
        1 / key_scale,
        1 / value_scale,
    )
    return rotated


def attend(
    queries: Tensor,
    cache: PagedKV,
    batch: AttentionBatch,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None = None,
    *,
    bias: RelativeBias | None = None,
) -> Tensor:
    """Run paged attention, with one call for the decodes and another for the prompts that follow them."""
    _, block_size, num_kv_heads, head_size = cache.keys.shape
    num_heads = queries.shape[1]
    output = torch.empty_like(queries)
    _kernels.attend_decodes(
        batch.num_decodes,
        output.data_ptr(),
        queries.data_ptr(),
        cache.keys.data_ptr(),
        cache.values.data_ptr(),
        batch.key_starts.data_ptr(),
        batch.key_ends.data_ptr(),
        batch.block_ids.data_ptr(),
        batch.table_starts.data_ptr(),
        num_heads,
        num_kv_heads,
        head_size,
        block_size,
        scale,
        soft_cap or 0.0,
        _pointer(sinks),
        STORAGES.index(cache.keys.dtype),
        *bias_arguments(bias),
    )
    if batch.num_seqs > batch.num_decodes:
        attend_prompts(
            _kernels,
            output,
            queries,
            cache,
            batch,
            scale,
            first_sequence=batch.num_decodes,
            soft_cap=soft_cap,
            sinks=sinks,
            bias=bias,
        )
    return output


def attend_in_place(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    block_size: int,
    batch: AttentionBatch,
    scale: float,
    *,
    bias: RelativeBias | None = None,
) -> Tensor:
    """Run the kernel for prompts on a projection's results, with no copy into a pool."""
    output = queries.new_empty(queries.shape)
    rows = PagedKV(keys, values)
    attend_prompts(
        _kernels, output, queries, rows, batch, scale, first_sequence=0, rows_block_size=block_size, bias=bias
    )
    return output


def sample(logits: Tensor, options: np.ndarray, upload: Upload) -> Tensor:
    """Shape each row's logits and draw its token, in one call."""
    if logits.dtype != torch.float32 or not logits.is_contiguous():
        logits = logits.float().contiguous()
    num_rows, vocab_size = logits.shape
    token_ids = torch.from_numpy(np.empty(num_rows, np.int64))
    _kernels.sample(num_rows, token_ids.data_ptr(), logits.data_ptr(), options.tobytes(), vocab_size)
    return token_ids


def route(
    logits: Tensor, bias: Tensor | None, router: Router, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their scores."""
    num_tokens = len(logits)
    shape = (num_tokens, router.num_chosen)
    ids = logits.new_empty(shape, dtype=torch.int32)
    scores = logits.new_empty(shape)
    _kernels.route(
        num_tokens,
        ids.data_ptr(),
        scores.data_ptr(),
        logits.data_ptr(),
        _pointer(bias),
        _pointer(expert_scales),
        router.num_experts,
        router.top_k,
        router.renormalises,
        router.is_sigmoid,
        router.num_groups,
        router.top_groups,
        router.scale,
        logits.shape[1],
        router.has_shared,
    )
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
    """Run the experts, whose weights have been through `pack_experts`."""
    num_tokens, top_k = ids.shape
    output = torch.empty_like(x)
    # The kernel's working memory has a row for each (token, expert) pair.
    num_rows = num_tokens * top_k + _SPARE_ROWS
    rows = x.new_empty(num_rows, down.weight.out_size + _SPARE_COLUMNS)
    inner = x.new_empty(num_rows, up.weight.out_size + _SPARE_COLUMNS)
    form = _ACTIVATION_FORMS[gate.activation]
    _kernels.experts(
        num_tokens,
        output.data_ptr(),
        rows.data_ptr(),
        inner.data_ptr(),
        x.data_ptr(),
        ids.data_ptr(),
        scores.data_ptr(),
        ctypes.addressof(up.weight),
        ctypes.addressof(down.weight),
        top_k,
        first_expert,
        up.count_held,
        form.number,
        gate.gated,
        gate.limit,
        gate.up_offset,
        form.linear,
        form.cubic,
    )
    return output


def _state_arguments(state: PagedState, batch: StateBatch) -> tuple[int, ...]:
    """Return what recurrent.c calls STATE_ARGUMENTS."""
    own_block_ids = batch.block_ids[state.part :]
    return (
        batch.first_rows.data_ptr(),
        batch.lengths.data_ptr(),
        batch.sources.data_ptr(),
        batch.targets.data_ptr(),
        batch.rows_left.data_ptr(),
        own_block_ids.data_ptr(),
        state.blocks.stride(0),
        state.blocks.data_ptr(),
    )


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: PagedState, batch: StateBatch
) -> Tensor:
    """Apply a short causal convolution, and save each segment's last inputs."""
    num_seqs = len(batch.lengths)
    num_channels, num_taps = weight.shape
    output = x.new_empty(x.shape)
    _kernels.convolve(
        num_seqs,
        output.data_ptr(),
        x.data_ptr(),
        weight.data_ptr(),
        _pointer(bias),
        *_state_arguments(state, batch),
        x.stride(0),
        num_channels,
        num_taps,
        silu,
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
    """Run linear attention, and save the state after each segment."""
    num_seqs = len(batch.lengths)
    num_key_heads = keys.shape[1]
    _, num_heads, key_size, value_size = state.blocks.shape
    output = values.new_empty(values.shape)
    _kernels.scan(
        num_seqs,
        output.data_ptr(),
        queries.data_ptr(),
        keys.data_ptr(),
        values.data_ptr(),
        log_decays.data_ptr(),
        rates.data_ptr(),
        *_state_arguments(state, batch),
        queries.stride(0),
        keys.stride(0),
        values.stride(0),
        num_key_heads,
        num_heads,
        key_size,
        value_size,
        is_delta,
    )
    return output


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, gates: DeltaGates, state: PagedState, batch: StateBatch
) -> Tensor:
    """Compute the gates with one kernel, and run the scan with another."""
    num_tokens, num_heads = gates.steps.shape
    log_decays = values.new_empty((num_tokens, num_heads))
    rates = torch.empty_like(log_decays)
    pointers = [tensor.data_ptr() for tensor in (log_decays, rates, *gates)]
    _kernels.delta_gates(num_tokens, *pointers, gates.steps.stride(0), num_heads)
    return scan(queries, keys, values, log_decays, rates, is_delta=True, state=state, batch=batch)


def gated_norm(x: Tensor, gates: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise and gate each head, in one pass."""
    num_tokens, num_heads, size = x.shape
    output = torch.empty_like(x)
    pointers = [tensor.data_ptr() for tensor in (output, x, gates, weight)]
    _kernels.gated_norm(num_tokens, *pointers, gates.stride(0), num_heads, size, eps)
    return output


def sigmoid_gate(x: Tensor, gates: Tensor, addend: Tensor | None) -> Tensor:
    """Gate `x` and add the `addend`, in one pass."""
    num_tokens, size = x.shape
    has_one_gate = gates.shape[1] == 1
    output = torch.empty_like(x)
    pointers = [_pointer(tensor) for tensor in (output, x, gates, addend)]
    _kernels.sigmoid_gate(num_tokens, *pointers, gates.stride(0), size, has_one_gate)
    return output


def pack_experts(weights: ExpertWeights, in_bfloat16: bool = False) -> ExpertWeights:
    """Lay out one projection of the experts for the kernel. The packed matrix holds the bias too."""
    weight, bias, count = weights
    matrix = PackedMatrix(_kernels.library, weight, bias, count, in_bfloat16)
    return ExpertWeights(matrix, None, count)


class PackedProduct:
    """A linear layer's product. It holds the weight and the bias in the kernels' layout."""

    def __init__(
        self, weight: Tensor | QuantizedWeight, bias: Tensor | None, in_bfloat16: bool = False
    ) -> None:
        self._matrix = PackedMatrix(_kernels.library, weight, bias, in_bfloat16=in_bfloat16)
        self._address = ctypes.addressof(self._matrix)
        self._out_size, self._in_size = weight.shape
        self._form = self._matrix.form
        self._strip = _kernels.library.strip_size(ctypes.byref(self._matrix))

    def __call__(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        num_rows = x.numel() // self._in_size
        output = x.new_empty((*x.shape[:-1], self._out_size))
        _kernels.linear(num_rows, output.data_ptr(), x.data_ptr(), self._address)
        return output

    def _checked(self, x: Tensor) -> Tensor:
        """Return `x` as the kernel reads it. With another width or dtype, C would read past its end."""
        if x.shape[-1] != self._in_size or x.dtype != torch.float32:
            raise ValueError(f"expected float32 rows of {self._in_size}, got {x.dtype} {list(x.shape)}")
        return x.contiguous()

    def look_up(self, ids: Tensor) -> Tensor:
        """Return these rows of the matrix, in float32."""
        ids = ids.int().contiguous()
        num_rows = len(ids)
        output = ids.new_empty((num_rows, self._in_size), dtype=torch.float32)
        _kernels.look_up(num_rows, output.data_ptr(), ids.data_ptr(), self._address)
        return output


def gains_by_fusion(width: int) -> bool:
    """Say whether an MLP of this `width` has enough strips for the threads to share."""
    return width >= _STRIP * max(2, torch.get_num_threads())


def mlp_obstacle(up: Any, down: Any, gated: bool, rest: Any) -> str | None:
    """Say why `fused_mlp` cannot take these products. Return None if it can."""
    if not isinstance(up, PackedProduct) or not isinstance(down, PackedProduct):
        return "their matrices are not each one packed product"
    if rest is not None:
        is_alike = isinstance(rest, PackedProduct) and rest._form == up._form
        if not is_alike:  # they share their rounded inputs
            return "the gate and the rest are not quantised alike"
    width = down._in_size
    if width % _STRIP:
        return f"their width is not a multiple of {_STRIP}"
    up_gives_both_halves = gated and rest is None
    up_size = 2 * width if up_gives_both_halves else width
    if up._out_size != up_size:
        return "their matrices differ in width"
    return None


def fused_mlp(
    x: Tensor, up: Any, down: Any, activation: Activation, gated: bool, rest: Any = None
) -> Tensor | None:
    """Run an MLP as one kernel, whose threads each take strips of its width. Return None if it cannot."""
    if mlp_obstacle(up, down, gated, rest):
        return None
    if down._in_size < down._strip * torch.get_num_threads():  # some threads would have no strip
        return None
    x = up._checked(x)
    num_rows = x.numel() // up._in_size
    output = x.new_empty((*x.shape[:-1], down._out_size))
    rest_address = None if rest is None else rest._address
    form = _ACTIVATION_FORMS[activation]
    _kernels.mlp(
        num_rows,
        output.data_ptr(),
        x.data_ptr(),
        up._address,
        rest_address,
        down._address,
        form.number,
        gated,
        form.linear,
        form.cubic,
    )
    return output


def pack_linear(weight: Tensor, bias: Tensor | None, in_bfloat16: bool = False) -> Product | None:
    """Pack a dense layer. Return None for an odd width, since the kernels read columns in pairs."""
    if weight.shape[1] % 2:
        return None
    return PackedProduct(weight, bias, in_bfloat16)


NATIVE_OPS = Ops(
    norm=norm,
    sandwich_norm=sandwich_norm,
    activate=activate,
    rotate_and_store=rotate_and_store,
    attend=attend,
    attend_in_place=attend_in_place,
    store_latents=_latent.store_latents,
    attend_latents=_latent.attend_latents,
    attend_expanded=_latent.attend_expanded,
    store_index_keys=partial(indexer.store_index_keys, _kernels),
    choose_keys=partial(indexer.choose_keys, _kernels),
    attend_chosen=partial(indexer.attend_chosen, _kernels),
    sample=sample,
    route=route,
    experts=experts,
    convolve=convolve,
    scan=scan,
    delta_rule=delta_rule,
    gated_norm=gated_norm,
    sigmoid_gate=sigmoid_gate,
    pack_quantized=PackedProduct,
    pack_linear=pack_linear,
    multiply_unpacked=partial(unpacked.multiply_unpacked, _kernels),
    add_lora=partial(unpacked.add_lora, _kernels),
    fused_mlp=fused_mlp,
    rotary_table=rotary_table,
    pack_experts=pack_experts,
    is_batch_invariant=True,
    record=partial(record, _kernels.replay),
)
BFLOAT16_OPS = replace(
    NATIVE_OPS,
    attend_in_place=None,  # keys that are rounded as they are stored multiply twice as fast
    pack_linear=partial(pack_linear, in_bfloat16=True),
    pack_experts=partial(pack_experts, in_bfloat16=True),
    attend_expanded=partial(_latent.attend_expanded, precision=torch.bfloat16),
    precision=torch.bfloat16,
)
HAS_BFLOAT16 = bool(_kernels.library.multiplies_bfloat16())
