// The forms in which weights and KV are stored, and their conversions from and to float32.
#include "vectors.h"

// NESTED is int4 whose groups' scales and offsets turn its codes into int8 as they are unpacked.
enum storage { FLOAT32, BFLOAT16, FLOAT16, FP8, INT8, INT6, INT5, INT4, INT3, INT2, FP4, NL4, NESTED };

INLINE long bits_of(enum storage storage) {
    static const uint8_t bits[] = {32, 16, 16, 8, 8, 6, 5, 4, 3, 2, 4, 4, 4};
    return bits[storage];
}

typedef uint16_t bits16 __attribute__((may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

#if defined(__AVX512F__)
#define READS_FLOAT16 1
#define WIDEN_HALVES(bits) (words) _mm512_cvtepu16_epi32((__m256i)(bits))
#define FROM_FLOAT16(bits) _mm512_cvtph_ps((__m256i)(bits))
#define WIDEN_BYTES(bytes) (halves) _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(bytes)))
#elif defined(__F16C__) && defined(__AVX2__)
#define READS_FLOAT16 1
#define WIDEN_HALVES(bits) (words) _mm256_cvtepu16_epi32((__m128i)(bits))
#define FROM_FLOAT16(bits) _mm256_cvtph_ps((__m128i)(bits))
#define WIDEN_BYTES(bytes) (halves) _mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)(bytes)))
#else
#define READS_FLOAT16 0
#define WIDEN_HALVES(bits) __builtin_convertvector(bits, words)
#endif

#ifdef __AVX512BF16__
#define MULTIPLIES_BFLOAT16 1
// Add to each lane the dot product of its two bfloat16 in `pairs` with the two in `other`.
INLINE floats add_pairs(floats sums, words pairs, uint32_t other) {
    return _mm512_dpbf16_ps(sums, (__m512bh)pairs, (__m512bh)(other + (words){0}));
}
#else
#define MULTIPLIES_BFLOAT16 0
#endif

union bits {
    float value;
    uint32_t word;
};

// FP8 is E4M3. Below 2^-6 it counts steps of 2^-9.
INLINE float from_fp8(uint8_t code) {
    const uint32_t size = code & 127;
    const float magnitude = size < 8 ? size / 512.0f : (union bits){.word = (size + (120 << 3)) << 20}.value;
    return code & 128 ? -magnitude : magnitude;
}

// Round to the nearest, and to even on a tie. Larger values than 448 saturate.
INLINE uint8_t to_fp8(float x) {
    const union bits size = {__builtin_fabsf(x) < 448 ? __builtin_fabsf(x) : 448};
    const uint32_t normal = ((size.word + 0x7FFFF + (size.word >> 20 & 1)) >> 20) - (120 << 3);
    return (size.value < 1 / 64.0f ? (uint32_t)__builtin_rintf(size.value * 512) : normal) | (x < 0) << 7;
}

// Round to the nearest, and to even on a tie.
INLINE uint32_t to_bfloat16(float x) {
    const uint32_t bits = (union bits){x}.word;
    return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}

INLINE float load_float(const void *array, long at, enum storage storage) {
#if READS_FLOAT16
    if (storage == FLOAT16) return _cvtsh_ss(((const bits16 *)array)[at]);
#endif
    if (storage == BFLOAT16) return (union bits){.word = (uint32_t)((const bits16 *)array)[at] << 16}.value;
    return storage == FP8 ? from_fp8(((const uint8_t *)array)[at]) : ((const float *)array)[at];
}

// Load a vector, from the element `at` on.
INLINE floats load_floats(const void *array, long at, enum storage storage) {
    if (storage == FLOAT32) return *(const floats *)((const float *)array + at);
    if (storage == BFLOAT16) return (floats)(WIDEN_HALVES(*(const halves *)((const bits16 *)array + at)) << 16);
#if READS_FLOAT16
    if (storage == FLOAT16) return FROM_FLOAT16(*(const halves *)((const bits16 *)array + at));
    return FROM_FLOAT16((WIDEN_BYTES((const char *)array + at) << 7) & 0xBFFF) * 256;  // as the low end of float16
#else
    floats values;
    for (int lane = 0; lane < LANES; lane++) values[lane] = load_float(array, at + lane, storage);
    return values;
#endif
}

// Store `count` numbers from the element `at` on, as float32, bfloat16 or FP8.
INLINE void store_floats(void *restrict array, long at, const float *restrict values, long count, enum storage storage) {
    if (storage == FLOAT32) memcpy((float *)array + at, values, 4 * count);
    long done = 0;
#if MULTIPLIES_BFLOAT16
    for (; storage == BFLOAT16 && done + LANES <= count; done += LANES)
        *(halves *)((bits16 *)array + at + done) = (halves)_mm512_cvtneps_pbh(*(const floats *)(values + done));
#endif
    for (long i = done; storage == BFLOAT16 && i < count; i++) ((bits16 *)array)[at + i] = to_bfloat16(values[i]);
    for (long i = 0; storage == FP8 && i < count; i++) ((uint8_t *)array)[at + i] = to_fp8(values[i]);
}
