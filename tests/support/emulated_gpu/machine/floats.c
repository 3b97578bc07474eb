// Arithmetic on floats. Approximate operations are exact here, and subnormal numbers are never flushed.
#include "types.h"

// These ignore a NaN, as PTX's do.
static inline float smaller(float a, float b) { return a < b || b != b ? a : b; }
static inline float larger(float a, float b) { return a > b || b != b ? a : b; }

// Apply `expression` to both halves of up to three sources.
#define HALF(type, shift, num_sources, expression)                            \
    ({                                                                        \
        type a = decode_##type(BITS(1) >> shift);                             \
        type b = num_sources > 1 ? decode_##type(BITS(2) >> shift) : 0;       \
        type c = num_sources > 2 ? decode_##type(BITS(3) >> shift) : 0;       \
        encode_##type(expression) << shift;                                   \
    })
#define PAIRED(name, type, num_sources, expression) \
    OPERATION(name) { STORE(b32, HALF(type, 0, num_sources, expression) | HALF(type, 16, num_sources, expression)) }

// Define an operation for float32, and for the 16-bit types alone and in pairs.
#define FLOAT(name, ARITY, num_sources, expression)      \
    ARITY(name##_f32, f32, f32, expression)              \
    ARITY(name##_f16, f16, f16, expression)              \
    ARITY(name##_bf16, bf16, bf16, expression)           \
    PAIRED(name##_f16x2, f16, num_sources, expression)   \
    PAIRED(name##_bf16x2, bf16, num_sources, expression)

FLOAT(neg, UNARY, 1, -a)
FLOAT(abs, UNARY, 1, fabsf(a))
FLOAT(add, BINARY, 2, a + b)
FLOAT(sub, BINARY, 2, a - b)
FLOAT(mul, BINARY, 2, a * b)
FLOAT(min, BINARY, 2, smaller(a, b))
FLOAT(max, BINARY, 2, larger(a, b))
FLOAT(min_NaN, BINARY, 2, a < b || a != a ? a : b)
FLOAT(max_NaN, BINARY, 2, a > b || a != a ? a : b)
FLOAT(fma, TERNARY, 3, fmaf(a, b, c))

// From sm_100 on, a float32 may be added to a 16-bit float, or to the product of two.
#define MIXED(type)                                                                                   \
    OPERATION(add_f32_##type) { STORE(f32, VALUE(type, 1) + VALUE(f32, 2)) }                          \
    OPERATION(sub_f32_##type) { STORE(f32, VALUE(type, 1) - VALUE(f32, 2)) }                          \
    OPERATION(fma_f32_##type) { STORE(f32, fmaf(VALUE(type, 1), VALUE(type, 2), VALUE(f32, 3))) }

MIXED(f16)
MIXED(bf16)

BINARY(div_f32, f32, f32, a / b)
BINARY(copysign_f32, f32, f32, copysignf(b, a))
UNARY(rcp_f32, f32, f32, 1 / a)
UNARY(sqrt_f32, f32, f32, sqrtf(a))
UNARY(rsqrt_f32, f32, f32, 1 / sqrtf(a))
UNARY(ex2_f32, f32, f32, exp2f(a))
UNARY(lg2_f32, f32, f32, log2f(a))
UNARY(tanh_f32, f32, f32, tanhf(a))
