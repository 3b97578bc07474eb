// A panel's product for weights of 8 or 4 bits, with rows that were rounded to 8 bits, by VNNI or AVX2.
#include <math.h>
#include <stdlib.h>

#include "tile.h"

typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

#if defined(__AVX512BW__)
#define BYTEWISE(name, a, b) ((ints)_mm512_##name((__m512i)(a), (__m512i)(b)))
#define EXTEND(bytes) _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(bytes))))
#define MAX_ROWS TILE_ROWS
#elif defined(__AVX2__) && LANES == 8
#define BYTEWISE(name, a, b) ((ints)_mm256_##name((__m256i)(a), (__m256i)(b)))
#define EXTEND(bytes) _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(bytes))))
#define MAX_ROWS 4
#else
typedef uint8_t narrow __attribute__((vector_size(LANES), aligned(1), may_alias));
#define EXTEND(bytes) __builtin_convertvector(*(const narrow *)(bytes), floats)
#define MAX_ROWS 1
#endif

// Add to each lane the dot product of its four unsigned `codes` with the four signed bytes of `inputs`.
INLINE ints add_dots(ints sums, ints codes, int32_t inputs, int are_small) {
    const ints all = inputs + (ints){0};
#if defined(__AVX512VNNI__)
    return (ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)all);
#elif defined(__AVXVNNI__) && LANES == 8
    return (ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)all);
#elif defined(BYTEWISE)
    // Sums of two products must fit 16 bits, so a whole byte takes one pass for each half.
    if (!are_small)
        sums += BYTEWISE(madd_epi16, BYTEWISE(maddubs_epi16, (codes >> 4) & 0x0F0F0F0F, all), 0x100010 + (ints){0});
    if (!are_small) codes &= 0x0F0F0F0F;
    return sums + BYTEWISE(madd_epi16, BYTEWISE(maddubs_epi16, codes, all), 0x10001 + (ints){0});
#else
    for (int shift = 0; shift < 32; shift += 8) sums += ((codes >> shift) & 255) * ((all << (24 - shift)) >> 24);
    return sums;
#endif
}

// Turn each FP4 code into 12 plus twice its value.
INLINE ints from_fp4(ints codes) {
#define FP4_TABLE 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0
    static const uint8_t table[64] = {FP4_TABLE, FP4_TABLE, FP4_TABLE, FP4_TABLE};
#ifdef BYTEWISE
    return BYTEWISE(shuffle_epi8, *(const ints *)table, codes);
#else
    for (uint8_t *code = (uint8_t *)&codes; code < (uint8_t *)(&codes + 1); code++) *code = table[*code];
    return codes;
#endif
}

// A rounded row is its bytes, and then one of these for each block of inputs that share a scale.
struct __attribute__((may_alias)) block {
    float scale, sum;
    int32_t offset;  // what the usual zero point takes away from a sum of codes times bytes
};

// 64 inputs are one step of AMX. Longer blocks would be faster, but an outlier then coarsens too many inputs.
static inline long block_size(const struct matrix *matrix) {
    return matrix->group_size % 32 ? 16 : matrix->group_size % 64 || matrix->scales ? 32 : 64;
}

INLINE int usual_zero(enum storage storage) { return storage == INT8 ? 128 : storage == INT4 ? 8 : 12; }

INLINE void round_blocks(const struct matrix *matrix, float *restrict rounded, const float *restrict row, long first,
                         long count, int size) {
    struct block *block = (struct block *)(rounded + matrix->in_size / 4) + first / size;
    for (long start = 0; start < count; start += size) {
        uint32_t largest = 0;  // compared as bits, by which a NaN wins, and so reaches the result
        int sum = 0;
#pragma omp simd reduction(max : largest)
        for (int i = 0; i < size; i++) {
            const uint32_t own = ((const word *)row)[start + i] & INT32_MAX;
            largest = own > largest ? own : largest;
        }
        const float peak = (union bits){.word = largest}.value + 1e-30f, factor = 127 / peak;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < size; i++) {
            const int code = (int)rintf(row[start + i] * factor);
            ((int8_t *)rounded)[first + start + i] = code, sum += code;
        }
        *block++ = (struct block){peak / 127, peak / 127 * sum, -usual_zero(matrix->storage) * sum};
    }
}

void round_to_bytes(const struct matrix *matrix, float *rounded, const float *inputs, long start, long count) {
    switch (block_size(matrix)) {
        case 16: return round_blocks(matrix, rounded, inputs, start, count, 16);
        case 32: return round_blocks(matrix, rounded, inputs, start, count, 32);
        default: return round_blocks(matrix, rounded, inputs, start, count, 64);
    }
}

// With 4 bits, the high halves of a word's bytes are the next four inputs' codes.
INLINE ints unpack(ints codes, int part, enum storage storage) {
    if (storage != INT8) codes = (codes >> 4 * part) & 0x0F0F0F0F;
    return storage == FP4 ? from_fp4(codes) : codes;
}

INLINE void load_group(const struct matrix *panel, long group, floats scales[2], floats zeros[2]) {
    if (panel->scales) load_scales(panel, group, scales);
    for (int half = 0; panel->zeros && half < 2; half++) zeros[half] = EXTEND(panel->zeros + group * PANEL + half * LANES);
}

INLINE void multiply_tile(const struct tile *tile, int num_rows, enum storage storage, int has_groups) {
    const struct matrix *panel = &tile->panel;
    const long size = block_size(panel), stride = tile->x_stride, num_parts = storage == INT8 ? 1 : 2;
    const ints *codes = (const ints *)panel->weights;
    long ahead = tile->ahead;
    const floats usual = (float)usual_zero(storage) + (floats){0}, one = 1 + (floats){0};
    floats totals[MAX_ROWS][2] = {0}, scales[2] = {one, one}, zeros[2] = {usual, usual};
    const struct block *blocks = (const struct block *)(tile->x + panel->in_size / 4);
    if (num_rows == MAX_ROWS) fetch_output(tile, num_rows);
#define BLOCK(row) ((const struct block *)((const float *)blocks + (row) * stride))
    for (long start = 0, group = 0; start < panel->in_size; start += size, blocks++) {
        ints sums[MAX_ROWS][2];
#pragma GCC unroll 6
        for (int row = 0; row < num_rows; row++) sums[row][0] = sums[row][1] = (has_groups ? 0 : BLOCK(row)->offset) + (ints){0};
#pragma GCC unroll 1
        for (long at = start / 4; at < (start + size) / 4; at += num_parts, codes += 2, ahead += tile->ahead_step) {
            __builtin_prefetch(ahead_of(tile, ahead), 0, 2);
            if (LANES == 16 && num_rows < MAX_ROWS) __builtin_prefetch(ahead_of(tile, ahead) + 64, 0, 2);
#pragma GCC unroll 2
            for (int part = 0; part < num_parts; part++) {
                const ints own[2] = {unpack(codes[0], part, storage), unpack(codes[1], part, storage)};
#pragma GCC unroll 6
                for (int row = 0; row < num_rows; row++) {
                    const int32_t inputs = ((const word *)tile->x)[row * stride + at + part];
                    sums[row][0] = add_dots(sums[row][0], own[0], inputs, storage != INT8);
                    sums[row][1] = add_dots(sums[row][1], own[1], inputs, storage != INT8);
                }
            }
        }
        if (has_groups && start == group * panel->group_size) load_group(panel, group++, scales, zeros);
#pragma GCC unroll 6
        for (int row = 0; row < num_rows; row++)
#pragma GCC unroll 2
            for (int half = 0; half < 2; half++) {
                const floats product = __builtin_convertvector(sums[row][half], floats) * BLOCK(row)->scale;
                if (has_groups) totals[row][half] += scales[half] * (product - zeros[half] * BLOCK(row)->sum);
                else totals[row][half] += product;
            }
    }
#pragma GCC unroll 6
    for (int row = 0; row < num_rows; row++) store_row(tile, row, totals[row][0], totals[row][1]);
}

#ifdef __AMX_BF16__
// Multiply up to 32 rows. A block's sums are scaled while AMX makes the next one's.
INLINE void multiply_by_amx(struct tile *tile, const char *codes, long num_rows, int has_groups) {
    const struct matrix *panel = &tile->panel;
    const long size = block_size(panel), stride = tile->x_stride, count = panel->in_size / size;
    const floats usual = (float)usual_zero(panel->storage) + (floats){0}, one = 1 + (floats){0};
    floats totals[32][2] __attribute__((aligned(64))) = {0}, scales[2] = {one, one}, zeros[2] = {usual, usual};
    ints sums[2][32][2] __attribute__((aligned(64)));
    const struct block *blocks = (const struct block *)(tile->x + panel->in_size / 4);
    fetch_output(tile, num_rows);
    for (long index = 0, group = 0; index <= count; index++) {
        if (index < count) {
            clear_sums();
            fetch_ahead(tile);
            ADD_STEP(_tile_dpbsud, tile->x + index * size / 4, 4 * stride, codes + index * size * PANEL, num_rows > 16);
        }
        if (has_groups && (index - 1) * size == group * panel->group_size) load_group(panel, group++, scales, zeros);
        for (int row = 0; index && row < num_rows; row++)
#pragma GCC unroll 2
            for (int half = 0; half < 2; half++) {
                const ints own = sums[~index & 1][row][half] + (has_groups ? 0 : BLOCK(row)->offset);
                const floats product = __builtin_convertvector(own, floats) * BLOCK(row)->scale;
                if (has_groups) totals[row][half] += scales[half] * (product - zeros[half] * BLOCK(row)->sum);
                else totals[row][half] += product;
            }
        blocks += index > 0;
        if (index < count) store_sums(sums[index & 1], sizeof sums[0][0], num_rows > 16);
    }
    for (int row = 0; row < num_rows; row++) store_row(tile, row, totals[row][0], totals[row][1]);
}

static void multiply_rows_by_amx(struct tile tile, long num_rows) {
    const struct matrix *panel = &tile.panel;
    const long step = block_size(panel), num_passes = (num_rows + 31) / 32;
    const long num_unpacked = panel->storage == INT8 ? 0 : panel->in_size / 2;
    ints *unpacked = num_unpacked ? aligned_alloc(64, 64 * num_unpacked) : NULL;
    for (long at = 0; at < num_unpacked; at++)
        unpacked[at] = unpack(((const ints *)panel->weights)[at / 4 * 2 + at % 2], at / 2 % 2, panel->storage);
    const char *codes = unpacked ? (const char *)unpacked : panel->weights;
    tile.ahead_step = (step * bits_of(panel->storage) / 16 + num_passes - 1) / num_passes * 64;
    shape_registers(step);
    for (; num_rows > 0; num_rows -= 32, tile.output += 32 * tile.output_stride, tile.x += 32 * tile.x_stride) {
        if (unpacked || panel->scales) multiply_by_amx(&tile, codes, num_rows < 32 ? num_rows : 32, 1);
        else multiply_by_amx(&tile, codes, num_rows < 32 ? num_rows : 32, 0);
    }
    free(unpacked);
}
#endif

void multiply_bytes(struct tile tile, long num_rows) {
#ifdef __AMX_BF16__
    if (has_amx && num_rows > (tile.panel.scales ? 4 : 2) * MAX_ROWS) return multiply_rows_by_amx(tile, num_rows);
#endif
    const long num_words = tile.panel.in_size * bits_of(tile.panel.storage) / 32;
    if (tile.panel.storage == FP4) FOR_EACH_TILE(multiply_tile, MAX_ROWS, num_words, FP4, 1);
    else if (tile.panel.storage == INT4) FOR_EACH_TILE(multiply_tile, MAX_ROWS, num_words, INT4, 1);
    else if (tile.panel.scales) FOR_EACH_TILE(multiply_tile, MAX_ROWS, num_words, INT8, 1);
    else FOR_EACH_TILE(multiply_tile, MAX_ROWS, num_words, INT8, 0);
}

// The same sums as `multiply_tile` makes.
INLINE void multiply_panels(const struct tile *tiles, long count, enum storage storage, int has_groups) {
    const long size = block_size(&tiles->panel), in_size = tiles->panel.in_size, num_parts = storage == INT8 ? 1 : 2;
    const floats usual = (float)usual_zero(storage) + (floats){0}, one = 1 + (floats){0};
    const struct block *block = (const struct block *)(tiles->x + in_size / 4);
    floats totals[ROW_PANELS][2] = {0};
    for (long start = 0, group = 0; start < in_size; start += size, block++) {
        ints sums[ROW_PANELS][2];
#pragma GCC unroll 4
        for (int at = 0; at < ROW_PANELS; at++) sums[at][0] = sums[at][1] = (has_groups ? 0 : block->offset) + (ints){0};
#pragma GCC unroll 1
        for (long step = start / 4 / num_parts; step < (start + size) / 4 / num_parts; step++) {
            FOR_EACH_PANEL {
                const ints *codes = (const ints *)tiles[at].panel.weights + 2 * step;
                fetch_stream(codes, 2 * sizeof(ints));
#pragma GCC unroll 2
                for (int part = 0; part < num_parts; part++) {
                    const int32_t inputs = ((const word *)tiles->x)[step * num_parts + part];
                    sums[at][0] = add_dots(sums[at][0], unpack(codes[0], part, storage), inputs, storage != INT8);
                    sums[at][1] = add_dots(sums[at][1], unpack(codes[1], part, storage), inputs, storage != INT8);
                }
            }
        }
        group += start == (group + 1) * tiles->panel.group_size;
        FOR_EACH_PANEL {
            floats scales[2] = {one, one}, zeros[2] = {usual, usual};
            if (has_groups) load_group(&tiles[at].panel, group, scales, zeros);
            if (has_groups) __builtin_prefetch(tiles[at].panel.scales + (group + 4) * PANEL * bits_of(tiles->panel.scale_storage) / 8);
#pragma GCC unroll 2
            for (int half = 0; half < 2; half++) {
                const floats product = __builtin_convertvector(sums[at][half], floats) * block->scale;
                if (has_groups) totals[at][half] += scales[half] * (product - zeros[half] * block->sum);
                else totals[at][half] += product;
            }
        }
    }
    FOR_EACH_PANEL store_row(tiles + at, 0, totals[at][0], totals[at][1]);
}

void multiply_row_bytes(const struct tile *tiles, long count) {
    if (tiles->panel.storage == FP4) multiply_panels(tiles, count, FP4, 1);
    else if (tiles->panel.storage == INT4) multiply_panels(tiles, count, INT4, 1);
    else if (tiles->panel.scales) multiply_panels(tiles, count, INT8, 1);
    else multiply_panels(tiles, count, INT8, 0);
}
