// The processor's widest vector, in GCC's portable vector extensions.
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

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
