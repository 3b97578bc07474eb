// The processor's widest vector, in GCC's portable vector extensions.
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#define LANE_NUMBERS ((words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
#pragma GCC target("prefer-vector-width=512")
#elif defined(__AVX__)
#define LANES 8
#define LANE_NUMBERS ((words){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define LANES 4
#define LANE_NUMBERS ((words){0, 1, 2, 3})
#endif
#define WORTH_THREADS 16384  // elements; fewer are done before another thread has started
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t word __attribute__((may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Return a vector with `x` in every lane. Subtracting 0 changes no number, not even -0, and so costs nothing.
INLINE floats splat(float x) { return x - (floats){0}; }

// Return a * b + c, rounded once if the processor has FMA. The compiler is free to fuse or not to fuse the plain
// expression, and chooses differently from place to place. So code whose bits must agree uses this.
INLINE floats multiply_add(floats a, floats b, floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__FP_FAST_FMAF)
    for (int lane = 0; lane < LANES; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE floats chosen(words mask, floats when_set, floats otherwise) {
    return (floats)((mask & (words)when_set) | (~mask & (words)otherwise));
}

INLINE floats larger(floats a, floats b) {
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX__)
    return _mm256_max_ps(a, b);
#else
    return chosen((words)(a > b), a, b);
#endif
}

INLINE floats smaller(floats a, floats b) {
#if defined(__AVX512F__)
    return _mm512_min_ps(a, b);
#elif defined(__AVX__)
    return _mm256_min_ps(a, b);
#else
    return chosen((words)(a < b), a, b);
#endif
}

// Keep `x` in a register. Otherwise GCC may load it again for each instruction that uses it.
INLINE words in_register(words x) {
#ifdef __x86_64__
    __asm__("" : "+v"(x));
#endif
    return x;
}

// Transpose a square of LANES by LANES words in place. Each round swaps the blocks that lie off the diagonal.
INLINE void transpose_square(words rows[LANES]) {
#pragma GCC unroll 4
    for (uint32_t size = 1; size < LANES; size *= 2) {
        const words is_right = (words)((LANE_NUMBERS & size) != 0);
        const words left_blocks = LANE_NUMBERS + (is_right & (LANES - size));
#pragma GCC unroll 16
        for (int row = 0; row < LANES; row++) {
            if (row & size) continue;
            const words upper = rows[row];
            const words lower = rows[row + size];
            rows[row] = __builtin_shuffle(upper, lower, left_blocks);
            rows[row + size] = __builtin_shuffle(upper, lower, left_blocks + size);
        }
    }
}

// The same from `source` to `target`. The strides are in words.
INLINE void transpose(void *target, long target_stride, const void *source, long source_stride) {
    words rows[LANES];
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++) rows[row] = *(const words *)((const word *)source + row * source_stride);
    transpose_square(rows);
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++) *(words *)((word *)target + row * target_stride) = rows[row];
}

// libm's expf is a call, which keeps a loop from being vectorised. This is 2^n times a Taylor series.
INLINE float exponential(float x) {
    x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    union { float value; uint32_t bits; } power = {x * 1.44269504f + 12582912.0f};  // puts n in the low bits
    float n = power.value - 12582912.0f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    power.bits = (power.bits + 127) << 23;
    float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    return power.value * (1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * tail))));
}

// x * sigmoid(linear * x + cubic * x^3), which is SiLU, or the quick or tanh form of GELU.
INLINE float times_sigmoid(float x, float linear, float cubic) {
    return x / (1 + exponential(-x * (linear + cubic * x * x)));
}

// GELU itself. libm's erff is a call too, so this has Abramowitz and Stegun's formula 7.1.26, whose error is 1.5e-7.
INLINE float gelu(float x) {
    const float z = 0.70710678f * (x < 0 ? -x : x);
    const float t = 1 / (1 + 0.3275911f * z);
    const float series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const float tail = z > 8 ? 0 : 0.5f * t * series * exponential(-z * z);  // which keeps clear of subnormal numbers
    return x * (x < 0 ? tail : 1 - tail);
}

enum form { SIGMOID, GELU, RELU, RELU2 };

// Apply an activation in place. Only the form SIGMOID reads `linear` and `cubic`.
INLINE void activate_values(float *values, long count, enum form form, float linear, float cubic) {
    if (form == SIGMOID)
        for (long i = 0; i < count; i++) values[i] = times_sigmoid(values[i], linear, cubic);
    else if (form == GELU)
        for (long i = 0; i < count; i++) values[i] = gelu(values[i]);
    else
        for (long i = 0; i < count; i++) values[i] = values[i] < 0 ? 0 : values[i] * (form == RELU2 ? values[i] : 1);
}

INLINE float sum_of_lanes(floats x) {
#pragma GCC unroll 4
    for (int distance = LANES / 2; distance > 0; distance /= 2) x += __builtin_shuffle(x, LANE_NUMBERS ^ distance);
    return x[0];
}
