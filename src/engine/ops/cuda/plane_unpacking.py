"""Turns a tile of a matrix in planes into the weights that its GGUF file means, rounded only once.

Scales and offsets have up to 18 significant bits, so they are applied in float32, where a code times its
scale is exact. Integers get there as subnormal float16 numbers, which takes no slow conversion. Those are
2^24 times too small, and the scales make up for it.

As in unpacking.py, a tile is computed only from loads and constants.
"""

import triton
import triton.language as tl

from despina.engine.ops.cuda.unpacking import load_columns, load_words, split_halves
from despina.engine.ops.quantized_weight import NL4_VALUES

_NL4_BYTES = bytes(value + 128 for value in NL4_VALUES)
_NL4_WORDS = [int.from_bytes(_NL4_BYTES[start : start + 4], "little") for start in range(0, 16, 4)]
# Each of these gives the table's bytes for the four lowest nibbles of $1, from its first or its second half.
_NL4_LOWER = tl.constexpr(f"prmt.b32 $0, {_NL4_WORDS[0]}, {_NL4_WORDS[1]}, $1;")
_NL4_UPPER = tl.constexpr(f"prmt.b32 $0, {_NL4_WORDS[2]}, {_NL4_WORDS[3]}, $1;")
_SUBNORMAL_GAP = tl.constexpr(2.0**24)


@triton.jit
def _permute_word(words: tl.tensor, INSTRUCTION: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(
        asm=INSTRUCTION, constraints="=r,r", args=[words], dtype=tl.int32, is_pure=True, pack=1
    )


@triton.jit
def _fields(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Turn [rows, words] into [rows, words, fields in a byte] of words that have one field in each byte."""
    ROWS: tl.constexpr = words.shape[0]
    COUNT: tl.constexpr = words.shape[1]
    shifted = words
    if BITS <= 4:
        shifted = tl.join(shifted, shifted >> 4)
    if BITS <= 2:
        shifted = tl.join(shifted, shifted >> 2)
    if BITS == 1:
        shifted = tl.join(shifted, shifted >> 1)
    if BITS < 8:
        shifted &= ((1 << BITS) - 1) * 0x01010101
    return tl.reshape(shifted, [ROWS, COUNT, 8 // BITS])


@triton.jit
def _nl4_half(places: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Look four codes up in both halves of the table, and take each from the half that `choices` names."""
    lower = _permute_word(places, _NL4_LOWER)
    upper = _permute_word(places, _NL4_UPPER)
    return tl.inline_asm_elementwise(
        asm="prmt.b32 $0, $1, $2, $3;",
        constraints="=r,r,r,r",
        args=[lower, upper, choices],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def _nl4_fields(words: tl.tensor) -> tl.tensor:
    """Do as `_fields` does for 4 bits, but replace each code by its value plus 128."""
    places = words & 0x77777777
    choices = ((words >> 1) & 0x44444444) | 0x32103210
    first_bytes = _nl4_half(places, choices)
    last_bytes = _nl4_half(places >> 16, choices >> 16)
    # Each result has the low and the high nibbles' values in turn.
    low_nibbles, high_nibbles = tl.inline_asm_elementwise(
        asm="prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;",
        constraints="=&r,=r,r,r",
        args=[first_bytes, last_bytes],
        dtype=(tl.int32, tl.int32),
        is_pure=True,
        pack=1,
    )
    return tl.join(low_nibbles, high_nibbles)


@triton.jit
def _small_floats(words: tl.tensor) -> tl.tensor:
    """Turn each byte of `words` into float32, times 2^-24, along two new last axes."""
    first_pairs = _permute_word(words, "prmt.b32 $0, $1, 0, 0x4140;")
    last_pairs = _permute_word(words, "prmt.b32 $0, $1, 0, 0x4342;")
    return split_halves(tl.join(first_pairs, last_pairs), tl.float16).to(tl.float32)


@triton.jit
def _load_plane(
    plane: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    in_size: tl.tensor,
    BITS: tl.constexpr,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Load [rows, INPUTS / 16, 4 threads] of words, each of which has a field of a code in each byte."""
    ROWS: tl.constexpr = rows.shape[0]
    IN_WORD: tl.constexpr = 32 // BITS
    width = tl.cdiv(in_size, 4 * IN_WORD) * 4
    words = load_columns(plane, first_row, rows, start // IN_WORD, width, INPUTS // IN_WORD)
    fields = _nl4_fields(words) if KIND == "nl4" else _fields(words, BITS)
    by_thread = tl.reshape(fields, [ROWS, INPUTS // IN_WORD // 4, 4, 8 // BITS])
    return tl.reshape(tl.permute(by_thread, [0, 1, 3, 2]), [ROWS, INPUTS // 16, 4])


@triton.jit
def _scale_spans(small: tl.tensor, scales: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """Multiply `small` [rows, columns] by `scales` [rows, spans], and subtract any `offsets`."""
    ROWS: tl.constexpr = small.shape[0]
    COLUMNS: tl.constexpr = small.shape[1]
    SPANS: tl.constexpr = scales.shape[1]
    by_span = tl.reshape(small, [ROWS, SPANS, COLUMNS // SPANS])
    results = by_span * scales[:, :, None]
    if offsets is not None:
        results -= offsets[:, :, None]
    return tl.reshape(results, [ROWS, COLUMNS])


@triton.jit
def _load_scales(
    factors: tl.tensor,
    integer_scales: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    in_size: tl.tensor,
    height: tl.tensor,
    GROUP: tl.constexpr,
    LAYOUT: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Load [rows, groups] of scales, times 2^24, and of offsets. A zero point becomes an offset."""
    ROWS: tl.constexpr = rows.shape[0]
    GROUPS: tl.constexpr = INPUTS // GROUP
    SPAN: tl.constexpr = LAYOUT.factor_span
    if LAYOUT.factor_bits == 32 and LAYOUT.has_offsets:
        words = load_words(factors, rows, start, in_size, height, SPAN // 2, INPUTS)
        by_span = tl.reshape(words, [ROWS, INPUTS // SPAN, 2])
        scales, offsets = tl.split(by_span.to(tl.float32, bitcast=True))
    elif LAYOUT.factor_bits == 32:
        words = load_words(factors, rows, start, in_size, height, SPAN, INPUTS)
        scales = words.to(tl.float32, bitcast=True)
    elif LAYOUT.pairs_factors:
        words = load_words(factors, rows, start, in_size, height, 2 * SPAN, INPUTS)
        by_word = split_halves(words, tl.float16).to(tl.float32)
        scales = tl.reshape(by_word, [ROWS, INPUTS // SPAN])
    else:
        words = load_words(factors, rows, start, in_size, height, SPAN, INPUTS)
        scales, offsets = tl.split(split_halves(words, tl.float16).to(tl.float32))
    scales *= _SUBNORMAL_GAP

    if integer_scales is not None:
        IN_GROUP: tl.constexpr = 2 if LAYOUT.has_offsets else 1
        WORD_SPAN: tl.constexpr = 32 // LAYOUT.integer_bits // IN_GROUP * GROUP
        words = load_words(integer_scales, rows, start, in_size, height, WORD_SPAN, INPUTS)
        integers = _small_floats(_fields(words, LAYOUT.integer_bits))
        if LAYOUT.has_offsets:
            small_scales, small_offsets = tl.split(tl.reshape(integers, [ROWS, GROUPS, 2]))
            scales = _scale_spans(small_scales, scales * _SUBNORMAL_GAP, None)
            offsets = _scale_spans(small_offsets, offsets * _SUBNORMAL_GAP, None)
        else:
            small_scales = tl.reshape(integers, [ROWS, GROUPS])
            scales = _scale_spans(small_scales, scales * _SUBNORMAL_GAP, scales * 128.0)
    if not LAYOUT.has_offsets:
        offsets = scales * (LAYOUT.zero_point / _SUBNORMAL_GAP)
    return scales, offsets


@triton.jit
def load_planes(
    codes: tl.tensor,
    high_codes: tl.tensor,  # this and `integer_scales` may be None
    factors: tl.tensor,
    integer_scales: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,  # counted from `first_row`
    start: tl.tensor,
    in_size: tl.tensor,
    height: tl.tensor,
    KIND: tl.constexpr,
    RUN_LENGTH: tl.constexpr,
    GROUP: tl.constexpr,
    LAYOUT: tl.constexpr,
    INPUTS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Load [rows, INPUTS] of the weights from the column `start` on, with all but their rows' scales."""
    ROWS: tl.constexpr = rows.shape[0]
    words = _load_plane(codes, first_row, rows, start, in_size, LAYOUT.low_bits, KIND, INPUTS)
    if high_codes is not None:
        high_words = _load_plane(high_codes, first_row, rows, start, in_size, LAYOUT.high_bits, KIND, INPUTS)
        words |= high_words << LAYOUT.low_bits
    # This undoes the dealing of the codes to four threads. It only renames registers.
    by_thread = tl.reshape(_small_floats(words), [ROWS, INPUTS // 16, 4, 4 // RUN_LENGTH, RUN_LENGTH])
    small_codes = tl.reshape(tl.permute(by_thread, [0, 1, 3, 2, 4]), [ROWS, INPUTS])
    if KIND == "int8":  # whose plane has 128 added
        small_codes -= 128 / _SUBNORMAL_GAP
    scales, offsets = _load_scales(
        factors, integer_scales, first_row + rows, start, in_size, height, GROUP, LAYOUT, INPUTS
    )
    return _scale_spans(small_codes, scales, offsets).to(dtype)
