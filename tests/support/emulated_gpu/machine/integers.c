// Arithmetic on integers, bits and predicates.
#include "types.h"

#define WIDTH(type) (8 * (uint32_t)sizeof(type))

// Sums and products wrap around, so they are computed in the `bits` type, which is unsigned.
#define ARITHMETIC(type, bits)                                                       \
    BINARY(add_##type, bits, bits, a + b)                                            \
    BINARY(sub_##type, bits, bits, a - b)                                            \
    UNARY(neg_##type, bits, bits, -a)                                                \
    BINARY(mul_lo_##type, bits, bits, 1u * a * b)                                    \
    TERNARY(mad_lo_##type, bits, bits, 1u * a * b + c)                               \
    BINARY(mul_hi_##type, type, type, (unsigned __int128)a * b >> WIDTH(type))       \
    BINARY(div_##type, type, type, b ? (__int128)a / b : -1)                         \
    BINARY(rem_##type, type, type, b ? (__int128)a % b : a)                          \
    BINARY(min_##type, type, type, a < b ? a : b)                                    \
    BINARY(max_##type, type, type, a > b ? a : b)                                    \
    UNARY(abs_##type, bits, type, a < 0 ? -(bits)a : a)                              \
    UNARY(shr_##type, type, type, BITS(2) < WIDTH(type) ? a >> BITS(2) : -(a < 0))   \
    UNARY(bfe_##type, type, type, field_of_##type(a, BITS(2) & 255, BITS(3) & 255))

#define FIELD(type, bits)                                                            \
    static inline type field_of_##type(type whole, uint32_t start, uint32_t length) { \
        if (length == 0) return 0;                                                   \
        if (start >= WIDTH(type)) return -(whole < 0);                               \
        if (start + length >= WIDTH(type)) return whole >> start;                    \
        type at_top = (bits)whole << (WIDTH(type) - start - length);                 \
        return at_top >> (WIDTH(type) - length);                                     \
    }

#define LOGIC(type)                        \
    BINARY(and_##type, type, type, a & b)  \
    BINARY(or_##type, type, type, a | b)   \
    BINARY(xor_##type, type, type, a ^ b)  \
    UNARY(not_##type, type, type, ~a)

#define OF_WIDTH(width)                                                                     \
    FIELD(s##width, b##width) ARITHMETIC(s##width, b##width)                                \
    FIELD(u##width, b##width) ARITHMETIC(u##width, b##width)                                \
    LOGIC(b##width)                                                                         \
    UNARY(shl_b##width, b##width, b##width, BITS(2) < width ? a << BITS(2) : 0)             \
    UNARY(shr_b##width, b##width, b##width, BITS(2) < width ? a >> BITS(2) : 0)             \
    UNARY(popc_b##width, u32, b##width, __builtin_popcountll(a))                            \
    UNARY(clz_b##width, u32, b##width, a ? __builtin_clzll(a) - (64 - width) : width)

OF_WIDTH(16) OF_WIDTH(32) OF_WIDTH(64) LOGIC(pred)

#define WIDENING(type, wide)                               \
    BINARY(mul_wide_##type, wide, type, (wide)a * b)       \
    BINARY(mad_wide_##type, wide, type, (wide)a * b + (uint64_t)VALUE(wide, 3))

WIDENING(s16, s32) WIDENING(u16, u32) WIDENING(s32, s64) WIDENING(u32, u64)

// Funnel shifts of the 64 bits that `b` and `a` make.
TERNARY(shf_l_wrap_b32, b32, b32, ((b64)b << 32 | a) << (c & 31) >> 32)
TERNARY(shf_r_wrap_b32, b32, b32, ((b64)b << 32 | a) >> (c & 31))
TERNARY(shf_l_clamp_b32, b32, b32, ((b64)b << 32 | a) << (c < 32 ? c : 32) >> 32)
TERNARY(shf_r_clamp_b32, b32, b32, ((b64)b << 32 | a) >> (c < 32 ? c : 32))

static inline b32 insert_field(b32 field, b32 whole, b32 start, b32 length) {
    if (start >= 32) return whole;
    b32 mask = (length < 32 ? (1u << length) - 1 : ~0u) << start;
    return (whole & ~mask) | (field << start & mask);
}
TERNARY(bfi_b32, b32, b32, insert_field(a, b, c & 255, BITS(4) & 255))

// Each nibble of `selectors` picks one of eight bytes. Its top bit asks for that byte's sign instead.
static inline b32 permute_bytes(b32 low, b32 high, b32 selectors) {
    b32 result = 0;
    for (int place = 0; place < 4; place++) {
        b32 selector = selectors >> 4 * place;
        b32 byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 255;
        result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
    }
    return result;
}
TERNARY(prmt_b32, b32, b32, permute_bytes(a, b, c))

static inline b32 look_up_bits(b32 a, b32 b, b32 c, b32 truth_table) {
    b32 result = 0;
    for (int row = 0; row < 8; row++) {
        b32 matches = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
        result |= matches & -(truth_table >> row & 1);
    }
    return result;
}
TERNARY(lop3_b32, b32, b32, look_up_bits(a, b, c, BITS(4)))
