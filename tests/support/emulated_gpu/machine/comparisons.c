// Comparisons, and choices by their results.
#include "types.h"

#define EQUALITY(type)                           \
    BINARY(setp_eq_##type, pred, type, a == b)   \
    BINARY(setp_ne_##type, pred, type, a < b || a > b)

#define ORDER(type)                              \
    EQUALITY(type)                               \
    BINARY(setp_lt_##type, pred, type, a < b)    \
    BINARY(setp_le_##type, pred, type, a <= b)   \
    BINARY(setp_gt_##type, pred, type, a > b)    \
    BINARY(setp_ge_##type, pred, type, a >= b)

// The comparisons that end in `u` also hold if either side is a NaN.
#define FLOAT_ORDER(type)                                      \
    ORDER(type)                                                \
    BINARY(setp_equ_##type, pred, type, !(a < b || a > b))     \
    BINARY(setp_neu_##type, pred, type, a != b)                \
    BINARY(setp_ltu_##type, pred, type, !(a >= b))             \
    BINARY(setp_leu_##type, pred, type, !(a > b))              \
    BINARY(setp_gtu_##type, pred, type, !(a <= b))             \
    BINARY(setp_geu_##type, pred, type, !(a < b))              \
    BINARY(setp_nan_##type, pred, type, a != a || b != b)      \
    BINARY(setp_num_##type, pred, type, a == a && b == b)

#define OF_WIDTH(width) EQUALITY(b##width) ORDER(s##width) ORDER(u##width)

OF_WIDTH(16) OF_WIDTH(32) OF_WIDTH(64)
FLOAT_ORDER(f32) FLOAT_ORDER(f16) FLOAT_ORDER(bf16)

BINARY(selp_b32, b32, b32, VALUE(pred, 3) ? a : b)
BINARY(selp_b64, b64, b64, VALUE(pred, 3) ? a : b)
