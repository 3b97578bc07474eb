// Moves and conversions.
#include "types.h"

UNARY(mov_b32, b32, b32, a)
UNARY(mov_b64, b64, b64, a)

#define CAST(to, from) UNARY(cvt_##to##_##from, to, from, a)
#define FROM_INTEGERS(to) \
    CAST(to, s8) CAST(to, u8) CAST(to, s16) CAST(to, u16) CAST(to, s32) CAST(to, u32) CAST(to, s64) CAST(to, u64)

static inline double clamp(double value, double least, double most) {
    return value != value ? 0 : value < least ? least : value > most ? most : value;
}

// A float saturates, and a NaN gives zero.
#define INTEGER(to, least, most)                                                    \
    FROM_INTEGERS(to)                                                               \
    UNARY(cvt_rzi_##to##_f32, to, f32, clamp(truncf(a), least, most))               \
    UNARY(cvt_rni_##to##_f32, to, f32, clamp(rintf(a), least, most))                \
    UNARY(cvt_rmi_##to##_f32, to, f32, clamp(floorf(a), least, most))

INTEGER(s8, INT8_MIN, INT8_MAX) INTEGER(u8, 0, UINT8_MAX)
INTEGER(s16, INT16_MIN, INT16_MAX) INTEGER(u16, 0, UINT16_MAX)
INTEGER(s32, INT32_MIN, INT32_MAX) INTEGER(u32, 0, UINT32_MAX)
FROM_INTEGERS(s64) FROM_INTEGERS(u64)

#define FLOAT(to) FROM_INTEGERS(to) CAST(to, f32) CAST(to, f16) CAST(to, bf16)

FLOAT(f32) FLOAT(f16) FLOAT(bf16)

UNARY(cvt_rzi_f32_f32, f32, f32, truncf(a))
UNARY(cvt_rni_f32_f32, f32, f32, rintf(a))
UNARY(cvt_rmi_f32_f32, f32, f32, floorf(a))
UNARY(cvt_rpi_f32_f32, f32, f32, ceilf(a))
UNARY(cvt_sat_f32_f32, f32, f32, clamp(a, 0, 1))
UNARY(cvt_rna_tf32_f32, tf32, f32, a)

// The first source goes to the upper half of a pair.
BINARY(cvt_f16x2_f32, b32, f32, encode_f16(a) << 16 | encode_f16(b))
BINARY(cvt_bf16x2_f32, b32, f32, encode_bf16(a) << 16 | encode_bf16(b))
BINARY(cvt_satfinite_e4m3x2_f32, b16, f32, encode_e4m3(a) << 8 | encode_e4m3(b))
UNARY(cvt_f16x2_e4m3x2, b32, b16, encode_f16(decode_e4m3(a >> 8)) << 16 | encode_f16(decode_e4m3(a)))
UNARY(cvt_f16x2_e5m2x2, b32, b16, (a & 0xFF00u) << 16 | (a & 0xFFu) << 8)
