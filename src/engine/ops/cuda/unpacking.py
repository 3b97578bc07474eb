"""Turns a tile of a PackedWeight into 16-bit floats, two at a time, in the thread that multiplies them.

The GPU's conversions between types are slow, so the codes' bits are moved into a float's instead.

Triton loads a tile straight into the tensor cores' layout only if all that it is computed from are loads and
constants. A range, a scalar or anything else that is computed before the loop would send the unpacked tile
through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def split_halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Read each of `words` as two 16-bit floats, along a new last axis."""
    # ptxas sees that this split and the later joining cancel out, which it does not see of shifts.
    low, high = tl.inline_asm_elementwise(
        asm="mov.b32 {$0, $1}, $2;",
        constraints="=h,=h,r",
        args=[words],
        dtype=(tl.int16, tl.int16),
        is_pure=True,
        pack=1,
    )
    return tl.join(low, high).to(dtype, bitcast=True)


@triton.jit
def _offset_bits(HALF: tl.constexpr) -> tl.constexpr:
    """Return the bits of the float whose last digit counts ones: 128 in bfloat16, and 1024 in float16."""
    return 0x4300 if tl.bfloat16 == HALF else 0x6400


@triton.jit
def _add_offset(words: tl.tensor, MASK: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Make the bits of each half that are in MASK the last digits of the offset, in one instruction."""
    mask = tl.full(words.shape, MASK * 0x10001, tl.int32)
    offset = tl.full(words.shape, _offset_bits(HALF) * 0x10001, tl.int32)
    return tl.inline_asm_elementwise(
        asm="lop3.b32 $0, $1, $2, $3, 0xEA;",  # ($1 & $2) | $3
        constraints="=r,r,r,r",
        args=[words, mask, offset],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )


@triton.jit
def _neighbours(words: tl.tensor, NIBBLE: tl.constexpr, KIND: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Put this nibble of both halves of each word in its place in a 16-bit float."""
    if KIND == "int4":
        pairs = _add_offset(words >> 4 * NIBBLE, 15, HALF)
    elif tl.bfloat16 == HALF:
        # FP4 is read as the low end of the float's range. One product moves both the sign and the rest.
        PLACE: tl.constexpr = 4 * (NIBBLE % 2)
        codes = (words >> 8 * (NIBBLE // 2)) & (0x000F000F << PLACE)
        pairs = (codes * (0x1040 >> PLACE)) & ~0x7E3F7E3F  # bits 15 and 8 to 6 of each half stay
    else:
        codes = words >> 4 * NIBBLE
        signs = (codes & 0x00080008) << 12
        magnitudes = (codes & 0x00070007) << 9
        pairs = signs | magnitudes
    return pairs


@triton.jit
def _unpack_nibbles(
    words: tl.tensor, KIND: tl.constexpr, RUN_LENGTH: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """Turn [rows, words] into [rows, columns]: FP4's values, or int4's codes plus the offset."""
    ROWS: tl.constexpr = words.shape[0]
    COLUMNS: tl.constexpr = 8 * words.shape[1]
    first = _neighbours(words, 0, KIND, HALF)
    third = _neighbours(words, 2, KIND, HALF)
    even = tl.join(first, third)
    second = _neighbours(words, 1, KIND, HALF)
    fourth = _neighbours(words, 3, KIND, HALF)
    odd = tl.join(second, fourth)
    dealt = split_halves(tl.join(even, odd), HALF)
    # This undoes the dealing of the codes to four words. It only renames registers.
    TURNS: tl.constexpr = 8 // RUN_LENGTH
    by_word = tl.reshape(dealt, [ROWS, COLUMNS // 32, 4, TURNS, RUN_LENGTH])
    by_turn = tl.permute(by_word, [0, 1, 3, 2, 4])
    values = tl.reshape(by_turn, [ROWS, COLUMNS])
    if KIND == "fp4":
        BIAS_GAP: tl.constexpr = 126 if tl.bfloat16 == HALF else 14  # between the two types' exponents
        values *= tl.full([1, 1], 2.0**BIAS_GAP, HALF)
    return values


@triton.jit
def _unpack_bytes(pairs: tl.tensor, KIND: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Turn [rows, pairs] of int8 or FP8 codes into their values. The load has refused FP8's NaN."""
    # Each byte gets a half of the word, and its sign fills the rest of that half.
    words = tl.inline_asm_elementwise(
        asm="prmt.b32 $0, $1, 0, 0x9180;",
        constraints="=r,r",
        args=[pairs.to(tl.uint32)],
        dtype=tl.int32,
        is_pure=True,
        pack=1,
    )
    if KIND == "int8":  # the low seven bits count upwards, and the eighth counts -128
        low_bits = split_halves(_add_offset(words, 127, HALF), HALF)
        sign_bit = split_halves(_add_offset(words, 128, HALF), HALF)
        values = low_bits - sign_bit
    elif tl.bfloat16 == HALF:
        # FP8 is read as the low end of the float's range, where its subnormal numbers are the float's.
        values = split_halves((words << 4) & ~0x780F780F, HALF)
        values *= tl.full([1, 1, 1], 2.0**120, HALF)
    else:
        values = split_halves((words << 7) & ~0x407F407F, HALF)
        values *= tl.full([1, 1, 1], 2.0**8, HALF)
    ROWS: tl.constexpr = pairs.shape[0]
    COLUMNS: tl.constexpr = 2 * pairs.shape[1]
    return tl.reshape(values, [ROWS, COLUMNS])


@triton.jit
def load_columns(
    matrix: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,  # counted from `first_row`
    start: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Load [rows, COUNT] of a row-major `matrix` from the column `start` on, with zeros past its `width`."""
    matrix += first_row.to(tl.int64) * width
    start = tl.multiple_of(start, COUNT)
    columns = start + tl.arange(0, COUNT)[None, :]
    offsets = rows[:, None] * width + columns
    return tl.load(matrix + offsets, columns < width, 0.0)


@triton.jit
def load_words(
    table: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    in_size: tl.tensor,
    height: tl.tensor,
    SPAN: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Load [rows, words] of a `table` of scales or zero points, in which a word serves SPAN columns."""
    COUNT: tl.constexpr = (INPUTS + SPAN - 1) // SPAN
    places = start // SPAN + tl.arange(0, COUNT)[None, :]
    words = table.to(tl.pointer_type(tl.int32))
    offsets = places * height + rows[:, None]
    return tl.load(words + offsets, places * SPAN < in_size, 0)


@triton.jit
def _upper_half(bits: tl.tensor) -> tl.tensor:
    """Cut the `bits` of float32 numbers down to bfloat16."""
    return (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _scale_in_two_parts(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Multiply 4-bit `codes` in bfloat16 by `scales` with float16's 11 bits, and round only the result.

    bfloat16 holds a scale's first 8 bits. The other 3, times a code, fit it too.
    """
    leading = scales.to(tl.int32, bitcast=True) & ~0xFFFF
    rest = scales - leading.to(tl.float32, bitcast=True)
    small_products = codes * _upper_half(rest.to(tl.int32, bitcast=True))
    return tl.fma(codes, _upper_half(leading), small_products)


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor,  # None to leave them out
    zeros: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,  # counted from `first_row`
    start: tl.tensor,
    in_size: tl.tensor,
    height: tl.tensor,
    KIND: tl.constexpr,
    RUN_LENGTH: tl.constexpr,
    GROUP: tl.constexpr,
    ZEROS_BESIDE_SCALES: tl.constexpr,
    INPUTS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Load [rows, INPUTS] of the weights from the column `start` on, with all but their rows' scales."""
    HALF: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    if KIND == "int4" or KIND == "fp4":
        width = tl.cdiv(in_size, 32) * 4
        words = load_columns(codes, first_row, rows, start // 8, width, INPUTS // 8)
        values = _unpack_nibbles(words, KIND, RUN_LENGTH, HALF)
        if KIND == "int4" and zeros is None and not ZEROS_BESIDE_SCALES:
            OFFSET: tl.constexpr = 128 if tl.bfloat16 == HALF else 1024
            values -= tl.full([1, 1], 8 + OFFSET, HALF)  # the zero point is 8
    else:
        width = in_size // 16 * 8  # so written, Triton knows that it is a multiple of 8
        codes = codes.to(tl.pointer_type(tl.uint16))
        byte_pairs = load_columns(codes, first_row, rows, start // 2, width, INPUTS // 2)
        values = _unpack_bytes(byte_pairs, KIND, HALF)

    if scales is not None:
        ROWS: tl.constexpr = rows.shape[0]
        COUNT: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        STORED: tl.constexpr = scales.dtype.element_ty
        rows += first_row
        if tl.float32 == STORED:
            scale_bits = load_words(scales, rows, start, in_size, height, GROUP, INPUTS)
            scale = scale_bits.to(STORED, bitcast=True)
            if zeros is not None:
                zero = load_words(zeros, rows, start, in_size, height, GROUP, INPUTS)
        elif ZEROS_BESIDE_SCALES:
            pairs = load_words(scales, rows, start, in_size, height, GROUP, INPUTS)
            low_halves = pairs.to(tl.int16)
            scale = low_halves.to(STORED, bitcast=True).to(dtype)
            zero = pairs >> 16
        else:
            pairs = load_words(scales, rows, start, in_size, height, 2 * GROUP, INPUTS)
            by_word = split_halves(pairs, STORED)
            scale = tl.reshape(by_word, [ROWS, COUNT])
            # bfloat16 would round a float16 scale, as GGUF's Q4_0 and Q8_0 have.
            scale = scale.to(tl.float32 if tl.float16 == STORED and dtype == tl.bfloat16 else dtype)
        grouped = tl.reshape(values, [ROWS, COUNT, INPUTS // COUNT])
        if zeros is not None or ZEROS_BESIDE_SCALES:
            if KIND == "int4":
                zero_bits = zero + _offset_bits(HALF)  # the codes have that offset too
                zero = zero_bits.to(tl.int16).to(HALF, bitcast=True)
            else:
                zero = zero.to(tl.float32).to(HALF)
            grouped -= zero[:, :, None]
        if KIND == "int4" and tl.float16 == STORED and scale.dtype == tl.float32 and dtype == tl.bfloat16:
            scaled = _scale_in_two_parts(grouped, scale[:, :, None])
        else:  # float32 scales may be too small for 16 bits, so their products are in float32
            scaled = grouped * scale[:, :, None]
        values = tl.reshape(scaled, [ROWS, INPUTS])
    return values.to(dtype)
