// PTX's types. Each has a C type to compute in, and `decode_` and `encode_` between that and its bits.
#pragma once
#include <math.h>

#include "machine.h"

#define INTEGER_TYPE(name, type)                                  \
    typedef type name;                                            \
    static inline name decode_##name(uint64_t bits) { return bits; } \
    static inline uint64_t encode_##name(name value) { return value; }

#define INTEGER_TYPES(bits)                  \
    INTEGER_TYPE(s##bits, int##bits##_t)     \
    INTEGER_TYPE(u##bits, uint##bits##_t)    \
    INTEGER_TYPE(b##bits, uint##bits##_t)

INTEGER_TYPES(8) INTEGER_TYPES(16) INTEGER_TYPES(32) INTEGER_TYPES(64)

typedef uint32_t pred;
static inline pred decode_pred(uint32_t bits) { return bits & 1; }
static inline uint32_t encode_pred(pred value) { return value & 1; }

#define REINTERPRET(from, to, value) ((union { from in; to out; }){.in = value}).out

typedef float f32, bf16, f16, tf32, e4m3;
static inline f32 decode_f32(uint32_t bits) { return REINTERPRET(uint32_t, float, bits); }
static inline uint32_t encode_f32(f32 value) { return REINTERPRET(float, uint32_t, value); }

static inline bf16 decode_bf16(uint32_t bits) { return decode_f32(bits << 16); }
static inline uint32_t encode_bf16(bf16 value) {
    uint32_t bits = encode_f32(value);
    uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return value == value ? rounded : 0x7FFF;
}

// Round `size`, which is in range, to a float of these many fraction bits and this exponent bias.
static inline uint32_t narrow_size(float size, int fraction_bits, int bias) {
    int dropped = 23 - fraction_bits;
    uint32_t bits = encode_f32(size);
    uint32_t rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    uint32_t normal = rounded - ((127 - bias) << fraction_bits);
    // At this size, a float32's steps are the narrow type's smallest.
    float anchor = decode_f32((127 + dropped + 1 - bias) << 23);
    uint32_t subnormal = encode_f32(size + anchor) - encode_f32(anchor);
    return bits < (uint32_t)(128 - bias) << 23 ? subnormal : normal;
}

static inline float widen_size(uint32_t bits, int fraction_bits, int bias) {
    float normal = decode_f32((bits << (23 - fraction_bits)) + ((127 - bias) << 23));
    float subnormal = (int32_t)bits * decode_f32((128 - bias - fraction_bits) << 23);
    return bits >> fraction_bits ? normal : subnormal;
}

static inline f16 decode_f16(uint32_t bits) {
    uint32_t size_bits = bits & 0x7FFF;
    float size = size_bits > 0x7C00 ? NAN : size_bits == 0x7C00 ? INFINITY : widen_size(size_bits, 10, 15);
    return bits & 0x8000 ? -size : size;
}
static inline uint32_t encode_f16(f16 value) {
    uint32_t size_bits = fabsf(value) < 65520 ? narrow_size(fabsf(value), 10, 15) : 0x7C00;
    return value == value ? (encode_f32(value) >> 16 & 0x8000) | size_bits : 0x7FFF;
}

static inline e4m3 decode_e4m3(uint32_t bits) {
    float size = (bits & 0x7F) == 0x7F ? NAN : widen_size(bits & 0x7F, 3, 7);
    return bits & 0x80 ? -size : size;
}
static inline uint32_t encode_e4m3(e4m3 value) {  // It saturates.
    uint32_t size_bits = narrow_size(fabsf(value) < 448 ? fabsf(value) : 448, 3, 7);
    return value == value ? (encode_f32(value) >> 24 & 0x80) | size_bits : 0x7F;
}

static inline tf32 decode_tf32(uint32_t bits) { return decode_f32(bits & 0xFFFFE000); }
static inline uint32_t encode_tf32(tf32 value) { return (encode_f32(value) + 0x1000) & 0xFFFFE000; }

static inline uint64_t wide_bits(const Warp *warp, int row, int lane) {
    return warp->rows[row][lane] | (uint64_t)warp->rows[row + 1][lane] << 32;
}

// The bits and the value of an operand in the current `lane`.
#define BITS(index) warp->rows[operands[index]][lane]
#define VALUE(type, index) \
    decode_##type(sizeof(type) == 8 ? wide_bits(warp, operands[index], lane) : BITS(index))

static inline void store_row(Warp *warp, int row, const Row bits) {
    uint32_t *restrict target = warp->rows[row];
    EACH_LANE target[lane] = warp->active[lane] ? bits[lane] : target[lane];
}

// Compute `expression` for each `lane`, and store it in the active lanes of the first operand.
#define STORE(type, expression)                                 \
    Row low, high;                                              \
    EACH_LANE {                                                 \
        uint64_t result = encode_##type(expression);            \
        low[lane] = result;                                     \
        if (sizeof(type) == 8) high[lane] = result >> 32;       \
    }                                                           \
    store_row(warp, operands[0], low);                          \
    if (sizeof(type) == 8) store_row(warp, operands[0] + 1, high);

// Define an operation by an `expression` of its sources `a`, `b` and `c`, which are all of `type`.
#define UNARY(name, result, type, expression) \
    OPERATION(name) { STORE(result, ({ type a = VALUE(type, 1); expression; })) }
#define BINARY(name, result, type, expression) \
    UNARY(name, result, type, ({ type b = VALUE(type, 2); expression; }))
#define TERNARY(name, result, type, expression) \
    BINARY(name, result, type, ({ type c = VALUE(type, 3); expression; }))
