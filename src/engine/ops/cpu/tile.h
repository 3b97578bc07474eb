// What the products of all kinds of weights share: a few rows times one panel.
#pragma once
#include <string.h>

#include "matrix.h"
#include "amx.h"

// Two sums for each row, two weights and an input fill the registers.
#define TILE_ROWS (LANES == 16 ? 12 : 6)
#define UNROLLED _Pragma("GCC unroll 12")

#define STREAM_LEAD (ROW_PANELS == 1 ? 6144 : 1024)  // bytes, by which one row's prefetches are ahead
#define FEW_ROWS 6
#define FEW_ROWS_LEAD 8192  // the same for up to FEW_ROWS
// A Xeon's core reads a third faster if the next panel is prefetched in several places at once.
#define NUM_STREAMS (LANES == 16 && !IS_AMD ? 4 : 1)

struct tile {
    struct matrix panel;  // its arrays begin at this panel
    float *output;
    const float *x;
    const char *next;  // panel, of which this tile prefetches its share, from the byte `ahead` on
    long ahead, ahead_step, stream_bytes, output_stride, x_stride, num_columns;
    int continues;  // from the sums that `output` holds
};

void multiply_floats(struct tile tile, long num_rows);
void multiply_bfloat16(struct tile tile, long num_rows);
void multiply_bytes(struct tile tile, long num_rows);
void multiply_row_floats(const struct tile *tiles, long count);
void multiply_row_bfloat16(const struct tile *tiles, long count);
void multiply_row_bytes(const struct tile *tiles, long count);

// Say whether AMX multiplies this matrix of bfloat16. It rounds its sums in its own way, so it then takes all rows.
INLINE int is_for_amx(const struct matrix *matrix) {
#ifdef __AMX_BF16__
    return has_amx && matrix->rounds_rows && matrix->storage == BFLOAT16 && matrix->group_size % 32 == 0;
#else
    return 0;
#endif
}

// Load a vector of scales or offsets, from the element `at` on.
INLINE floats load_numbers(const void *array, long at, enum storage storage) {
    if (storage == BFLOAT16) return load_floats(array, at, BFLOAT16);
    if (storage == FLOAT16) return load_floats(array, at, FLOAT16);
    if (storage == FLOAT32) return load_floats(array, at, FLOAT32);
    const void *bytes = (const int8_t *)array + at;
#if defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes)));
#else
    typedef int8_t narrow __attribute__((vector_size(LANES), aligned(1), may_alias));
    return __builtin_convertvector(*(const narrow *)bytes, floats);
#endif
}

// Return half of the sums that a row starts from. They are 0 in its first slice.
INLINE floats first_sums(const struct tile *tile, int row, int half) {
    if (!tile->continues) return (floats){0};
    const float *source = tile->output + row * tile->output_stride;
    if (tile->num_columns >= PANEL) return ((const floats *)source)[half];
    floats sums[2] = {0};
    memcpy(sums, source, 4 * tile->num_columns);
    return sums[half];
}

INLINE void store_row(const struct tile *tile, int row, floats low, floats high) {
    floats result[2] = {low, high};
    UNROLLED for (int half = 0; half < 2; half++) {
        floats bias = {0};
        if (tile->panel.bias) bias = ((const floats *)tile->panel.bias)[half];
        if (tile->panel.row_scales) result[half] = multiply_add(result[half], ((const floats *)tile->panel.row_scales)[half], bias);
        else if (tile->panel.bias) result[half] += bias;
    }
    float *target = tile->output + row * tile->output_stride;
    if (tile->num_columns >= PANEL) {
        ((floats *)target)[0] = result[0];
        ((floats *)target)[1] = result[1];
    } else {
        const floats columns[2] = {result[0], result[1]};
        memcpy(target, columns, 4 * tile->num_columns);
    }
}

// The inputs of a tile's rows. Twelve pointers would not fit the registers, so each is a sum that an instruction can form.
struct row_pointers {
    const char *first, *seventh;
    long stride, three_strides, five_strides;  // in bytes
};

INLINE struct row_pointers point_at_rows(const float *x, long x_stride) {
    struct row_pointers rows = {(const char *)x, (const char *)(x + 6 * x_stride), 4 * x_stride, 12 * x_stride, 20 * x_stride};
    return rows;
}

// Return the word `at` of a row.
INLINE word input_of(const struct row_pointers *rows, int row, int at) {
    const char *base = row < 6 ? rows->first : rows->seventh;
    const long distance = row % 6 == 3 ? rows->three_strides : row % 6 == 5 ? rows->five_strides : row % 6 * rows->stride;
    return ((const word *)(base + distance))[at];
}

INLINE struct row_pointers moved(struct row_pointers rows, long bytes) {
    rows.first += bytes;
    rows.seventh += bytes;
    return rows;
}

// Move on by `count` words. The empty statement keeps GCC from making a pointer for each row after all.
INLINE void advance(struct row_pointers *rows, long count) {
    rows->first += 4 * count;
    rows->seventh += 4 * count;
    __asm__("" : "+r"(rows->first), "+r"(rows->seventh), "+r"(rows->stride), "+r"(rows->three_strides), "+r"(rows->five_strides));
}

// Return what to prefetch once `done` bytes of the next panel have been. The streams take turns of two cache lines.
INLINE const char *ahead_of(const struct tile *tile, unsigned long done) {
    if (NUM_STREAMS == 1) return tile->next + done;
    return tile->next + done / 128 % NUM_STREAMS * tile->stream_bytes + done / (128 * NUM_STREAMS) * 128 + done % 128;
}

// Repeat a statement for each `at` of one row's `count` panels, unrolled so that their sums are in registers.
#define FOR_EACH_PANEL _Pragma("GCC unroll 4") for (int at = 0; at < ROW_PANELS; at++) if (at < count)

INLINE void fetch_lines(const char *start, long bytes) {
    UNROLLED for (long at = 0; at < bytes; at += 64) __builtin_prefetch(start + at, 0, 2);
}

// Prefetch a little ahead of `bytes` of a `panel` that one row is about to be multiplied by. On AMD's cores, lines that
// are fetched as non-temporal come as fast as others, and take no room in the L3 cache.
INLINE void fetch_stream(const struct matrix *panel, const void *weights, long bytes) {
    const char *ahead = (const char *)weights + STREAM_LEAD;
    if (IS_AMD && !panel->stays_cached) {
        UNROLLED for (long at = 0; at < bytes; at += 64) __builtin_prefetch(ahead + at, 0, 0);
    } else {
        UNROLLED for (long at = 0; at < bytes; at += 64) __builtin_prefetch(ahead + at, 0, IS_AMD ? 3 : 2);
    }
}

// Prefetch the next `tile->ahead_step` bytes of the next panel.
INLINE void fetch_ahead(struct tile *tile) {
    for (long at = 0; at < tile->ahead_step; at += 64) __builtin_prefetch(ahead_of(tile, tile->ahead + at), 0, 2);
    tile->ahead += tile->ahead_step;
}

// Prefetch the results' places, or storing them would stall, with AMX for longer than it multiplies.
INLINE void fetch_output(const struct tile *tile, long num_rows) {
    for (long at = 0; at < 2 * num_rows; at++) __builtin_prefetch(tile->output + at / 2 * tile->output_stride + at % 2 * LANES, 1, 2);
}

// Choose how many of the `left` rows the next tile takes. There is code for 1 to 6, 8 and 12. A tile of very few
// rows would wait for its own sums, so the small tiles share the rows evenly.
INLINE long next_tile_rows(long left, long max_rows) {
    if (max_rows >= 12 && (left >= 16 || left == 12)) return 12;
    if (max_rows >= 8 && (left >= 12 || left == 8)) return 8;
    const long largest = max_rows < 6 ? max_rows : 6;
    if (left > largest * largest) return largest;
    const uint32_t num_tiles = (left + largest - 1) / largest;
    return (uint32_t)(left + num_tiles - 1) / num_tiles;
}

INLINE long count_tiles(long num_rows, long max_rows) {
    long count = 0;
    for (; num_rows > 0; num_rows -= next_tile_rows(num_rows, max_rows)) count++;
    return count;
}

// Call `multiply(rows, ...)` with `rows` as a constant, so that each size gets code of its own, with its sums in registers.
#define WITH_CONSTANT_ROWS(multiply, rows, max_rows, ...)                \
    do {                                                                 \
        if ((max_rows) >= 12 && (rows) == 12) multiply(12, __VA_ARGS__); \
        else if ((max_rows) >= 8 && (rows) == 8) multiply(8, __VA_ARGS__); \
        else if ((max_rows) >= 6 && (rows) == 6) multiply(6, __VA_ARGS__); \
        else if ((max_rows) >= 5 && (rows) == 5) multiply(5, __VA_ARGS__); \
        else if ((max_rows) >= 4 && (rows) == 4) multiply(4, __VA_ARGS__); \
        else if ((max_rows) >= 3 && (rows) == 3) multiply(3, __VA_ARGS__); \
        else if ((max_rows) >= 2 && (rows) == 2) multiply(2, __VA_ARGS__); \
        else multiply(1, __VA_ARGS__);                                   \
    } while (0)

// Call `multiply(rows, &tile, ...)` on `num_rows` rows, in tiles of up to `max_rows`. A tile prefetches `num_steps` times.
#define FOR_EACH_TILE(multiply, max_rows, num_steps, ...)                                      \
    do {                                                                                       \
        const long panel_bytes = tile.panel.in_size * PANEL * bits_of(tile.panel.storage) / 8; \
        const long num_prefetches = (num_steps) * count_tiles(num_rows, max_rows);             \
        tile.ahead_step = (panel_bytes + num_prefetches - 1) / num_prefetches;                 \
        for (long rows; num_rows > 0; num_rows -= rows) {                                      \
            rows = next_tile_rows(num_rows, max_rows);                                         \
            WITH_CONSTANT_ROWS(multiply, rows, max_rows, &tile, __VA_ARGS__);                  \
            tile.output += rows * tile.output_stride;                                          \
            tile.x += rows * tile.x_stride;                                                    \
            tile.ahead += (num_steps) * tile.ahead_step;                                       \
        }                                                                                      \
    } while (0)
