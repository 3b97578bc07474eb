// Sums of codes times inputs that were rounded to 8 bits. They are exact integers until a block ends.
#pragma once
#include "codes.h"

// How the products of bytes are added up. Without VNNI, they pass through 16 bits, so smaller codes need fewer steps.
enum method {
    DIRECT,     // into 32 bits
    IN_HALVES,  // in 16 bits, which hold a whole block's sums if the codes have 4 bits
    BY_SIGNS,   // the inputs take the weights' signs, since two products with whole unsigned bytes could overflow
};

INLINE enum method method_for(enum storage storage) {
#if !HAS_VNNI && defined(BYTEWISE)
    if (storage == INT8 || storage == NL4) return BY_SIGNS;
    if (storage == INT4 || storage == INT3 || storage == INT2) return IN_HALVES;
#endif
    return DIRECT;
}

// Add to each lane the dot product of its four unsigned `codes` with the four signed bytes of `four_inputs`.
INLINE ints add_dots(ints sums, words codes, word four_inputs, enum method method) {
    const ints inputs = (int32_t)four_inputs + (ints){0};
#if defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));  // GCC 12 puts two copies around the intrinsic
    return sums;
#elif HAS_VNNI
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(inputs));
    return sums;
#elif defined(BYTEWISE)
    ints pairs;
    if (method == BY_SIGNS) {
        const words weights = codes ^ 0x80808080;
#if LANES == 16
        const __mmask64 are_negative = _mm512_movepi8_mask((__m512i)weights);
        const __m512i signed_inputs = _mm512_mask_sub_epi8((__m512i)inputs, are_negative, (__m512i){0}, (__m512i)inputs);
        pairs = BYTEWISE(maddubs_epi16, _mm512_abs_epi8((__m512i)weights), signed_inputs);
#else
        pairs = BYTEWISE(maddubs_epi16, _mm256_abs_epi8((__m256i)weights), BYTEWISE(sign_epi8, inputs, weights));
#endif
    } else {
        pairs = BYTEWISE(maddubs_epi16, codes, inputs);
    }
    if (method == IN_HALVES) sums = BYTEWISE(add_epi16, sums, pairs);
    else sums += BYTEWISE(madd_epi16, pairs, 0x10001 + (ints){0});
    __asm__("" : "+v"(sums));  // or GCC reorders the additions, and spills their terms
    return sums;
#else
    for (int shift = 0; shift < 32; shift += 8) sums += (ints)((codes >> shift) & 255) * ((inputs << (24 - shift)) >> 24);
    return sums;
#endif
}

INLINE ints first_dots(const struct block *block, enum method method) {
    return (method == DIRECT ? block->zero_term : 0) + (ints){0};
}

// Return a block's sums of inputs times codes, each less the usual zero point.
INLINE ints whole_dots(ints sums, const struct block *block, enum method method) {
#ifdef BYTEWISE
    if (method == IN_HALVES) return BYTEWISE(madd_epi16, sums, 0x10001 + (ints){0}) + block->zero_term;
#endif
    return sums;
}

enum numbers { BY_ROW, SCALES, SCALES_AND_OFFSETS };  // what a matrix's groups have

INLINE enum numbers numbers_of(const struct matrix *matrix) {
    return !matrix->scales ? BY_ROW : has_offsets(matrix) ? SCALES_AND_OFFSETS : SCALES;
}

// Add a block's `dots` to half of a row's `total`. All kernels round only here, so all give the same bits.
INLINE floats add_block(floats total, ints dots, const struct block *block, const struct group *group, int half, enum numbers numbers) {
    floats factor = splat(block->scale);
    if (numbers != BY_ROW) factor *= group->scales[half];
    total = multiply_add(__builtin_convertvector(dots, floats), factor, total);
    if (numbers == SCALES_AND_OFFSETS) total = multiply_add(group->offsets[half], splat(block->negated_sum), total);
    return total;
}

INLINE const struct block *blocks_of(const struct matrix *matrix, const float *rounded_row) {
    return (const struct block *)(rounded_row + matrix->in_size / 4);
}
