// Operations across the lanes of a warp.
#include "types.h"

// Operands: the result, the value, a lane or a distance, and the bounds of the lane's segment.
// A lane whose source lies outside its segment keeps its own value.
#define SHUFFLE(mode, source_lane, is_inside)                                   \
    OPERATION(shfl_##mode##_b32) {                                              \
        STORE(b32, ({                                                           \
            int given = BITS(2) & 31;                                           \
            int segment_mask = BITS(3) >> 8 & 31;                               \
            int first = lane & segment_mask;                                    \
            int bound = first | (BITS(3) & 31 & ~segment_mask);                 \
            int source = source_lane;                                           \
            warp->rows[operands[1]][is_inside ? source : lane];                 \
        }))                                                                     \
    }

SHUFFLE(up, lane - given, source >= bound)
SHUFFLE(down, lane + given, source <= bound)
SHUFFLE(bfly, lane ^ given, source <= bound)
SHUFFLE(idx, first | (given & ~segment_mask), source <= bound)

// `total` is the result so far, and `value` the next lane's.
#define REDUCTION(name, type, neutral, expression)  \
    OPERATION(name) {                               \
        type total = neutral;                       \
        EACH_ACTIVE_LANE {                          \
            type value = VALUE(type, 1);            \
            total = expression;                     \
        }                                           \
        STORE(type, total)                          \
    }

REDUCTION(redux_add_s32, u32, 0, total + value)
REDUCTION(redux_min_s32, s32, INT32_MAX, value < total ? value : total)
REDUCTION(redux_max_s32, s32, INT32_MIN, value > total ? value : total)
REDUCTION(redux_min_u32, u32, UINT32_MAX, value < total ? value : total)
REDUCTION(redux_max_u32, u32, 0, value > total ? value : total)
REDUCTION(redux_and_b32, b32, UINT32_MAX, total & value)
REDUCTION(redux_or_b32, b32, 0, total | value)
REDUCTION(redux_xor_b32, b32, 0, total ^ value)
REDUCTION(vote_ballot_b32, b32, 0, total | (value & 1) << lane)

// Operands: the elected lane, and whether it is this one.
OPERATION(elect) {
    Row zeros = {0}, is_first = {1};
    store_row(warp, operands[0], zeros);
    store_row(warp, operands[1], is_first);
}

// Fences and the barrier of one warp. Accesses already happen in order here.
OPERATION(nothing) {}
