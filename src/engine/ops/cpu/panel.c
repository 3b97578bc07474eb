// One panel of a matrix product. Weights are widened in registers, or multiplied as bytes with rounded rows.
#include <math.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "matrix.h"

int reads_float16(void) {
#ifdef __F16C__
    return 1;
#else
    return 0;
#endif
}

typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

#if defined(__AVX512F__)
#define FROM_FLOAT16(bits) _mm512_cvtph_ps((__m256i)(bits))
#define EXTEND_SIGNED(bytes) (halves) _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(bytes)))
#define EXTEND_UNSIGNED(bytes) _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(bytes))))
#elif defined(__F16C__) && defined(__AVX2__)
#define FROM_FLOAT16(bits) _mm256_cvtph_ps((__m128i)(bits))
#define EXTEND_SIGNED(bytes) (halves) _mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)(bytes)))
#define EXTEND_UNSIGNED(bytes) _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(bytes))))
#else
#ifdef __F16C__
#define FROM_FLOAT16(bits) _mm256_cvtph_ps((__m128i)(bits))
#endif
INLINE floats EXTEND_UNSIGNED(const uint8_t *bytes) {
    floats values;
    for (int lane = 0; lane < LANES; lane++) values[lane] = bytes[lane];
    return values;
}
#endif

INLINE long bits_of(enum storage storage) { return storage == FLOAT32 ? 32 : storage < FP8 ? 16 : storage < INT4 ? 8 : 4; }

// Load one input's weights for a panel as float32. In bfloat16, word i holds the columns i and LANES + i.
// FP8 comes out 256 times too small, which its rows' scales make up for.
INLINE void widen(const char *weights, enum storage storage, floats wide[2]) {
    for (int half = 0; half < 2; half++) {
        if (storage == BFLOAT16) {
            const words pairs = *(const words *)weights;
            wide[half] = (floats)((pairs << 16 * !half) & 0xFFFF0000);
#ifdef FROM_FLOAT16
        } else if (storage == FLOAT16) {
            wide[half] = FROM_FLOAT16(((const halves *)weights)[half]);
#endif
        } else if (storage == FP8) {
#ifdef EXTEND_SIGNED
            wide[half] = FROM_FLOAT16((EXTEND_SIGNED(weights + half * LANES) << 7) & ~0x4000);
#else
            for (int lane = 0; lane < LANES; lane++) wide[half][lane] = from_fp8(weights[half * LANES + lane]) / 256;
#endif
        } else {
            wide[half] = ((const floats *)weights)[half];
        }
    }
}

struct tile {
    struct matrix panel;  // its arrays begin at this panel
    float *output;
    const float *x;
    const char *ahead;  // this tile's share of the next panel, to prefetch
    long x_stride, ahead_step, num_columns;
};

INLINE void load_scales(const struct matrix *panel, long group, floats scales[2]) {
    switch (panel->scale_storage) {
        case BFLOAT16: widen(panel->scales + group * PANEL * 2, BFLOAT16, scales); break;
        case FLOAT16: widen(panel->scales + group * PANEL * 2, FLOAT16, scales); break;
        default: widen(panel->scales + group * PANEL * 4, FLOAT32, scales);
    }
}

INLINE void store_row(const struct tile *tile, int row, floats low, floats high) {
    floats result[2] = {low, high};
    for (int half = 0; half < 2; half++) {
        if (tile->panel.row_scales) result[half] *= ((const floats *)tile->panel.row_scales)[half];
        if (tile->panel.bias) result[half] += ((const floats *)tile->panel.bias)[half];
    }
    float *target = tile->output + row * tile->panel.out_size;
    if (tile->num_columns >= PANEL) {
        ((floats *)target)[0] = result[0], ((floats *)target)[1] = result[1];
    } else {
        memcpy(target, result, 4 * tile->num_columns);
    }
}

INLINE void multiply_floats(const struct tile *tile, int num_rows, enum storage storage) {
    const long step = PANEL * bits_of(storage) / 8, in_size = tile->panel.in_size;
    const long group_size = storage == FP8 ? tile->panel.group_size : in_size;
    // A few rows have too few sums to hide an addition's latency, so even and odd inputs are summed apart.
    const int num_chains = num_rows <= TILE_ROWS / 2 ? 2 : 1;
    const char *ahead = tile->ahead;
    floats sums[TILE_ROWS][2] = {0}, scales[2] = {1 + (floats){0}, 1 + (floats){0}};
    for (long start = 0, group = 0; start < in_size; start += group_size, group++) {
        if (storage == FP8 && tile->panel.scales) load_scales(&tile->panel, group, scales);
        for (long input = start; input < start + group_size; input += num_chains) {
#pragma GCC unroll 2
            for (int chain = 0; chain < num_chains; chain++) {
                __builtin_prefetch(ahead, 0, 2);
                ahead += tile->ahead_step;
                floats weights[2];
                widen(tile->panel.weights + (input + chain) * step, storage, weights);
                if (storage == FP8) weights[0] *= scales[0], weights[1] *= scales[1];
#pragma GCC unroll 6
                for (int row = 0; row < num_rows; row++) {
                    const float value = tile->x[row * tile->x_stride + input + chain];
                    sums[chain * num_rows + row][0] += value * weights[0];
                    sums[chain * num_rows + row][1] += value * weights[1];
                }
            }
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < num_rows; row++) {
        if (num_chains == 2) sums[row][0] += sums[row + num_rows][0], sums[row][1] += sums[row + num_rows][1];
        store_row(tile, row, sums[row][0], sums[row][1]);
    }
}

#if defined(__AVX512BW__)
#define BYTEWISE(name, a, b) ((ints)_mm512_##name((__m512i)(a), (__m512i)(b)))
#elif defined(__AVX2__) && LANES == 8
#define BYTEWISE(name, a, b) ((ints)_mm256_##name((__m256i)(a), (__m256i)(b)))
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

// The inputs that share a scale, in a rounded row.
static inline long block_size(const struct matrix *matrix) { return matrix->group_size % 32 ? 16 : 32; }

void round_row(const struct matrix *matrix, float *rounded, const float *row) {
    const long size = block_size(matrix);
    float *factors = rounded + matrix->in_size / 4;
    for (long start = 0; start < matrix->in_size; start += size) {
        float peak = 1e-30f, taint = 0;  // a NaN must reach the result
        int sum = 0;
#pragma omp simd reduction(max : peak) reduction(+ : taint)
        for (long i = start; i < start + size; i++) peak = fabsf(row[i]) > peak ? fabsf(row[i]) : peak, taint += 0 * row[i];
        for (long i = start; i < start + size; i++) sum += ((int8_t *)rounded)[i] = (int)rintf(row[i] * (127 / peak));
        *factors++ = peak / 127 + taint, *factors++ = peak / 127 * sum;
    }
}

// A word of the weights is four inputs' codes for one result. With 4 bits, its bytes' high halves are four more.
INLINE void multiply_bytes(const struct tile *tile, int num_rows, enum storage storage) {
    const struct matrix *panel = &tile->panel;
    const long size = block_size(panel);
    const ints *codes = (const ints *)panel->weights;
    const char *ahead = tile->ahead;
    const floats usual_zero = (storage == INT8 ? 128.0f : storage == INT4 ? 8.0f : 12.0f) + (floats){0};
    floats totals[TILE_ROWS][2] = {0}, scales[2] = {1 + (floats){0}, 1 + (floats){0}}, zeros[2] = {usual_zero, usual_zero};
    const float *factors = tile->x + panel->in_size / 4;
    for (long start = 0, group = 0; start < panel->in_size; start += size, factors += 2) {
        if (start == group * panel->group_size) {
            if (panel->scales) load_scales(panel, group, scales);
            for (int half = 0; panel->zeros && half < 2; half++)
                zeros[half] = EXTEND_UNSIGNED(panel->zeros + group * PANEL + half * LANES);
            group++;
        }
        ints sums[TILE_ROWS][2] = {0};
#pragma GCC unroll 4
        for (long word = start / 4; word < (start + size) / 4; word += storage == INT8 ? 1 : 2) {
#pragma GCC unroll 2
            for (int half = 0; half < 2; half++) {
                __builtin_prefetch(ahead, 0, 2);
                ahead += tile->ahead_step;
                const ints stored = *codes++;
#pragma GCC unroll 2
                for (int part = 0; part < (storage == INT8 ? 1 : 2); part++) {
                    ints own = stored;
                    if (storage != INT8) own = (own >> 4 * part) & 0x0F0F0F0F;
                    if (storage == FP4) own = from_fp4(own);
#pragma GCC unroll 6
                    for (int row = 0; row < num_rows; row++) {
                        int32_t inputs;
                        memcpy(&inputs, tile->x + row * tile->x_stride + word + part, 4);
                        sums[row][half] = add_dots(sums[row][half], own, inputs, storage != INT8);
                    }
                }
            }
        }
#pragma GCC unroll 6
        for (int row = 0; row < num_rows; row++)
#pragma GCC unroll 2
            for (int half = 0; half < 2; half++) {
                const float *own = factors + row * tile->x_stride;
                totals[row][half] += scales[half] * (__builtin_convertvector(sums[row][half], floats) * own[0] - zeros[half] * own[1]);
            }
    }
#pragma GCC unroll 6
    for (int row = 0; row < num_rows; row++) store_row(tile, row, totals[row][0], totals[row][1]);
}

INLINE void multiply_tile(const struct tile *tile, int num_rows, enum storage storage) {
    storage >= INT8 ? multiply_bytes(tile, num_rows, storage) : multiply_floats(tile, num_rows, storage);
}

// Each case gets code of its own, with its sums in registers.
INLINE void multiply_rows(struct tile tile, long num_rows, enum storage storage) {
    const int tile_rows = storage >= INT8 && LANES < 16 ? TILE_ROWS / 2 : TILE_ROWS;  // bytes need twice the sums
    const long num_tiles = (num_rows + tile_rows - 1) / tile_rows;
    const long load_bytes = storage >= INT8 ? 4 * LANES : PANEL * bits_of(storage) / 8;
    const long num_loads = tile.panel.in_size * PANEL * bits_of(storage) / 8 / load_bytes;
    tile.ahead_step = (load_bytes + num_tiles - 1) / num_tiles;
    for (; num_rows > 0; num_rows -= tile_rows) {
        switch (num_rows < tile_rows ? num_rows : tile_rows) {
            case 1: multiply_tile(&tile, 1, storage); break;
            case 2: multiply_tile(&tile, 2, storage); break;
            case 3: multiply_tile(&tile, 3, storage); break;
            case 4: multiply_tile(&tile, 4, storage); break;
            case 5: multiply_tile(&tile, 5, storage); break;
            default: multiply_tile(&tile, TILE_ROWS, storage);
        }
        tile.output += tile_rows * tile.panel.out_size;
        tile.x += tile_rows * tile.x_stride;
        tile.ahead += num_loads * tile.ahead_step;
    }
}

void multiply_panel(const struct matrix *matrix, long panel, long next, float *output, const float *x, long x_stride,
                    long num_rows) {
    const long bytes = matrix->in_size * PANEL * bits_of(matrix->storage) / 8, column = panel % num_panels(matrix) * PANEL;
    const long num_scales = matrix->in_size / matrix->group_size * PANEL;
    struct tile tile = {*matrix, output + column, x, matrix->weights + next * bytes, x_stride, 0, matrix->out_size - column};
    tile.panel.weights += panel * bytes;
    if (matrix->scales) tile.panel.scales += panel * num_scales * bits_of(matrix->scale_storage) / 8;
    if (matrix->zeros) tile.panel.zeros += panel * num_scales;
    if (matrix->row_scales) tile.panel.row_scales += panel * PANEL;
    if (matrix->bias) tile.panel.bias += panel * PANEL;
    switch (matrix->storage) {
        case BFLOAT16: multiply_rows(tile, num_rows, BFLOAT16); break;
        case FLOAT16: multiply_rows(tile, num_rows, FLOAT16); break;
        case FP8: multiply_rows(tile, num_rows, FP8); break;
        case INT8: multiply_rows(tile, num_rows, INT8); break;
        case INT4: multiply_rows(tile, num_rows, INT4); break;
        case FP4: multiply_rows(tile, num_rows, FP4); break;
        default: multiply_rows(tile, num_rows, FLOAT32);
    }
}
