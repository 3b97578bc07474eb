// How a panel holds integer codes, and the numbers of their groups.
//
// A chunk is 16 inputs of a panel. Unpacked, it is eight vectors of unsigned bytes: for each four inputs, one vector for
// each half of the panel, with a word for each column. Packed, it takes as many vectors as a code has bits. The codes'
// low 8, 4 or 2 bits come first, and then the one or two that are left. In each of these planes, the first vectors'
// codes have the lowest bits of a byte, and the next vectors' lie above them.
#pragma once
#include "tile.h"

#define CHUNK 16
#define CHUNK_VECTORS 8
#define ROTATION 16  // the neighbouring inputs that a rotation mixes

typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

#if defined(__AVX512BW__)
#define BYTEWISE(name, a, b) ((ints)_mm512_##name((__m512i)(a), (__m512i)(b)))
#elif defined(__AVX2__) && LANES == 8
#define BYTEWISE(name, a, b) ((ints)_mm256_##name((__m256i)(a), (__m256i)(b)))
#endif

#if defined(BYTEWISE) && (defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && LANES == 8))
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

// A rounded row is its bytes, and then one of these for each block of inputs that share a scale.
struct __attribute__((may_alias)) block {
    float scale;
    float negated_sum;  // of the rounded inputs' values
    int32_t zero_term;  // what the usual zero point adds to a sum of codes times bytes
};

void round_to_bytes(const struct matrix *matrix, float *rounded, const float *inputs, long start, long count);

// Write `count` chunks of `panel` from the `first` on as bytes. Prefetch for the `tile` meanwhile, if there is one.
void unpack_chunks(words *bytes, const struct matrix *panel, long first, long count, struct tile *tile);

INLINE int low_bits_of(enum storage storage) {
    const int bits = bits_of(storage);
    return bits == 8 ? 8 : bits >= 4 ? 4 : 2;
}

// Return a `vector`'s bits from a `plane` that has `bits` of each code, moved to the bit `place` of their bytes.
INLINE words bits_from_plane(const words *plane, int bits, int vector, int place) {
    const int vectors_in_one = 8 / bits;
    const words shared = plane[vector / vectors_in_one];
    const int shift = bits * (vector % vectors_in_one) - place;
    const uint32_t mask = ((1u << bits) - 1) << place;
    return (shift >= 0 ? shared >> shift : shared << -shift) & mask * 0x01010101;
}

// Replace each byte, from 0 to 15, by that entry of a table. An entry is the value plus the usual zero point.
INLINE words from_table(words codes, enum storage storage) {
#define FP4_TABLE 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0  // twice the values, to make integers of them
#define NL4_TABLE 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241
    static const uint8_t fp4_table[64] = {FP4_TABLE, FP4_TABLE, FP4_TABLE, FP4_TABLE};
    static const uint8_t nl4_table[64] = {NL4_TABLE, NL4_TABLE, NL4_TABLE, NL4_TABLE};
    const uint8_t *table = storage == FP4 ? fp4_table : nl4_table;
#ifdef BYTEWISE
    return (words)BYTEWISE(shuffle_epi8, *(const ints *)table, codes);
#else
    for (uint8_t *code = (uint8_t *)&codes; code < (uint8_t *)(&codes + 1); code++) *code = table[*code];
    return codes;
#endif
}

struct chunk {
    const words *planes;
    words scales[2], lowest[2];  // if it is NESTED: each column's scale in both halves of its word, and its lowest code in all bytes
};

#if HAS_VNNI
// Return a vector in which each word has its own one of these `bytes` wherever `pattern` has 1, and 0 where it has 0x80.
INLINE words spread_bytes(const char *bytes, uint32_t pattern) {
    const words places = LANE_NUMBERS * (pattern & 0x01010101) | (pattern & 0x80808080);
#if LANES == 16
    return (words)BYTEWISE(shuffle_epi8, _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)bytes)), places);
#else
    return (words)BYTEWISE(shuffle_epi8, _mm256_broadcastq_epi64(_mm_loadl_epi64((const void *)bytes)), places);
#endif
}
#endif

INLINE struct chunk chunk_at(const struct matrix *panel, long index, enum storage storage) {
    struct chunk chunk = {(const words *)panel->weights + index * bits_of(storage)};
#if HAS_VNNI
    const long first = (index * CHUNK >> __builtin_ctzl(panel->group_size)) * PANEL;
    UNROLLED for (int half = 0; half < 2; half++) {
        if (storage != NESTED) break;
        chunk.scales[half] = spread_bytes(panel->scales + first + half * LANES, 0x80018001);
        chunk.lowest[half] = spread_bytes(panel->offsets + first + half * LANES, 0x01010101);
    }
#endif
    return chunk;
}

// Return one of the eight vectors of a `chunk`.
INLINE words unpack(const struct chunk *chunk, int vector, enum storage storage) {
    const int low_bits = low_bits_of(storage);
    const int high_bits = bits_of(storage) - low_bits;
    words codes = bits_from_plane(chunk->planes, low_bits, vector, 0);
    if (high_bits) codes |= bits_from_plane(chunk->planes + low_bits, high_bits, vector, low_bits);
    if (storage == FP4 || storage == NL4) return from_table(codes, storage);
#if HAS_VNNI
    // No byte overflows, so wider arithmetic serves.
    if (storage == NESTED) return (words)BYTEWISE(mullo_epi16, codes, chunk->scales[vector % 2]) + chunk->lowest[vector % 2];
#endif
    return codes;
}

// Call `function(..., storage)` with the storage of integers as a constant.
#define WITH_CONSTANT_STORAGE(function, storage, ...)      \
    switch (storage) {                                     \
        case INT8: function(__VA_ARGS__, INT8); break;     \
        case INT6: function(__VA_ARGS__, INT6); break;     \
        case INT5: function(__VA_ARGS__, INT5); break;     \
        case INT4: function(__VA_ARGS__, INT4); break;     \
        case INT3: function(__VA_ARGS__, INT3); break;     \
        case INT2: function(__VA_ARGS__, INT2); break;     \
        case FP4: function(__VA_ARGS__, FP4); break;       \
        case NL4: function(__VA_ARGS__, NL4); break;       \
        default: if (HAS_VNNI) function(__VA_ARGS__, NESTED); \
    }

// A weight is its code less the usual zero point, times its scale, less its offset. Zero points count as offsets.
struct group {
    floats scales[2], offsets[2];
};

INLINE int has_offsets(const struct matrix *matrix) { return matrix->storage != NESTED && (matrix->offsets || matrix->zeros); }

// Return the numbers of the group that has this `input`, in a `panel` that has scales.
INLINE struct group group_at(const struct matrix *panel, long input) {
    const long first = (input >> __builtin_ctzl(panel->group_size)) * PANEL;
    const long first_super = (input >> __builtin_ctzl(panel->super_size)) * PANEL;
    struct group group = {0};
    UNROLLED for (int half = 0; half < 2; half++) {
        const long at = first + half * LANES;
        if (panel->super_scales) {
            const long at_super = first_super + half * LANES;
            const floats factor = load_numbers(panel->super_scales, at_super, panel->super_storage);
            group.scales[half] = factor;
            if (panel->storage == NESTED) continue;
            group.scales[half] *= load_numbers(panel->scales, at, INT8);
            if (panel->zeros) group.offsets[half] = group.scales[half] * load_numbers(panel->zeros, at, INT8);
            if (!panel->offsets) continue;
            const floats offset_factor = load_numbers(panel->super_offsets, at_super, panel->super_storage);
            group.offsets[half] = load_numbers(panel->offsets, at, INT8) * offset_factor;
            continue;
        }
        group.scales[half] = load_numbers(panel->scales, at, panel->scale_storage);
        if (panel->zeros) group.offsets[half] = group.scales[half] * load_numbers(panel->zeros, at, INT8);
        else if (panel->offsets) group.offsets[half] = load_numbers(panel->offsets, at, panel->scale_storage);
    }
    return group;
}

// Prefetch the numbers of a block of `size` inputs.
INLINE void fetch_numbers(const struct matrix *panel, long first_input, long size) {
    const long first = (first_input >> __builtin_ctzl(panel->group_size)) * PANEL;
    const long number_bytes = bits_of(panel->scale_storage) / 8;
    const long num_bytes = ((size + panel->group_size - 1) >> __builtin_ctzl(panel->group_size)) * PANEL * number_bytes;
    for (long at = first * number_bytes; at < first * number_bytes + num_bytes; at += 64) {
        __builtin_prefetch(panel->scales + at);
        if (panel->offsets) __builtin_prefetch(panel->offsets + at);
    }
    if (panel->zeros) __builtin_prefetch(panel->zeros + first);
    if (!panel->super_scales) return;
    const long at = (first_input >> __builtin_ctzl(panel->super_size)) * PANEL * bits_of(panel->super_storage) / 8;
    __builtin_prefetch(panel->super_scales + at);
    if (panel->super_offsets) __builtin_prefetch(panel->super_offsets + at);
}

// Mix each ROTATION neighbours of `count` numbers by Hadamard's matrix, which keeps lengths and is its own inverse.
INLINE void rotate(float *target, const float *source, long count) {
    for (long start = 0; start < count; start += ROTATION) {
        floats parts[ROTATION / LANES];
        UNROLLED for (int part = 0; part < ROTATION / LANES; part++) {
            parts[part] = ((const floats *)(source + start))[part] * 0.25f;
            UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
                const floats signs = (floats)((words)splat(1) | ((words)((LANE_NUMBERS & distance) != 0) & 0x80000000));
                parts[part] = multiply_add(parts[part], signs, __builtin_shuffle(parts[part], LANE_NUMBERS ^ distance));
            }
        }
        UNROLLED for (int distance = 1; distance < ROTATION / LANES; distance *= 2)
            UNROLLED for (int part = 0; part < ROTATION / LANES; part++) {
                if (part & distance) continue;
                const floats first = parts[part];
                parts[part] = first + parts[part + distance];
                parts[part + distance] = first - parts[part + distance];
            }
        UNROLLED for (int part = 0; part < ROTATION / LANES; part++) ((floats *)(target + start))[part] = parts[part];
    }
}
