// One panel of a matrix product in float32, on weights that stay in 16 bits if the checkpoint stored them so.
#ifdef __F16C__
#include <immintrin.h>
#endif

#include "vectors.h"

#define PANEL (2 * LANES)        // columns of the result that one pass makes
#define TILE_ROWS 6              // 12 sums, 2 weights and an input fill AVX2's 16 registers
#define BLOCK_BYTES (192 << 10)  // of input rows, which then stay in the L2 cache

enum storage { FLOAT32, BFLOAT16, FLOAT16 };

// Load one input's weights for a panel as float32. In bfloat16, word i holds the columns i and LANES + i.
INLINE void widen(const char *weights, enum storage storage, floats *low, floats *high) {
    if (storage == BFLOAT16) {
        words pairs = *(const words *)weights;
        *low = (floats)(pairs << 16);
        *high = (floats)(pairs & 0xFFFF0000);
#if defined(__AVX512F__)
    } else if (storage == FLOAT16) {
        *low = _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)weights));
        *high = _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)weights + 1));
#elif defined(__F16C__)
    } else if (storage == FLOAT16) {
        *low = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)weights));
        *high = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)weights + 1));
#endif
    } else {
        *low = ((const floats *)weights)[0];
        *high = ((const floats *)weights)[1];
    }
}

struct tile {
    float *output;
    const float *x, *bias;
    const char *weights, *ahead;  // `ahead` is this tile's share of the next panel, to prefetch
    long in_size, x_stride, out_size, ahead_step, num_columns;
};

INLINE void multiply_tile(struct tile tile, int num_rows, enum storage storage) {
    const long step = PANEL * (storage == FLOAT32 ? 4 : 2);
    // A few rows have too few sums to hide an addition's latency, so even and odd inputs are summed apart.
    const int num_chains = num_rows <= TILE_ROWS / 2 ? 2 : 1;
    floats sums[TILE_ROWS][2] = {0};
    for (long input = 0; input < tile.in_size; input += num_chains) {
#pragma GCC unroll 2
        for (int chain = 0; chain < num_chains; chain++) {
            __builtin_prefetch(tile.ahead, 0, 2);
            tile.ahead += tile.ahead_step;
            floats low, high;
            widen(tile.weights + (input + chain) * step, storage, &low, &high);
#pragma GCC unroll 6
            for (int row = 0; row < num_rows; row++) {
                float value = tile.x[row * tile.x_stride + input + chain];
                sums[chain * num_rows + row][0] += value * low;
                sums[chain * num_rows + row][1] += value * high;
            }
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < num_rows; row++) {
        floats result[2];
        for (int half = 0; half < 2; half++) {
            result[half] = sums[row][half];
            if (num_chains == 2) result[half] += sums[row + num_rows][half];
            if (tile.bias) result[half] += ((const floats *)tile.bias)[half];
        }
        float *target = tile.output + row * tile.out_size;
        if (tile.num_columns >= PANEL) {
            ((floats *)target)[0] = result[0];
            ((floats *)target)[1] = result[1];
        } else {
            __builtin_memcpy(target, result, 4 * tile.num_columns);
        }
    }
}

// Each case gets code of its own, with its sums in registers.
INLINE void multiply_rows(struct tile tile, long num_rows, enum storage storage) {
    switch (num_rows) {
        case 1: multiply_tile(tile, 1, storage); break;
        case 2: multiply_tile(tile, 2, storage); break;
        case 3: multiply_tile(tile, 3, storage); break;
        case 4: multiply_tile(tile, 4, storage); break;
        case 5: multiply_tile(tile, 5, storage); break;
        default: multiply_tile(tile, TILE_ROWS, storage);
    }
}

static inline long panel_bytes(long in_size, enum storage storage) {
    return in_size * PANEL * (storage == FLOAT32 ? 4 : 2);
}

// Count the tiles of rows that are multiplied by all panels before the next ones are.
static inline long tiles_in_block(long in_size) {
    const long count = BLOCK_BYTES / (4 * TILE_ROWS * in_size);
    return count < 8 ? 8 : count;  // fewer would read the weights too often
}

// Multiply `num_rows` rows by one panel. `tile` describes the first rows, and its `ahead` the next panel.
static void multiply_panel(struct tile tile, long num_rows, enum storage storage) {
    const long num_tiles = (num_rows + TILE_ROWS - 1) / TILE_ROWS;
    tile.ahead_step = (panel_bytes(1, storage) + num_tiles - 1) / num_tiles;
    for (; num_rows > 0; num_rows -= TILE_ROWS) {
        switch (storage) {
            case BFLOAT16: multiply_rows(tile, num_rows, BFLOAT16); break;
            case FLOAT16: multiply_rows(tile, num_rows, FLOAT16); break;
            default: multiply_rows(tile, num_rows, FLOAT32);
        }
        tile.output += TILE_ROWS * tile.out_size;
        tile.x += TILE_ROWS * tile.x_stride;
        tile.ahead += tile.in_size * tile.ahead_step;
    }
}
