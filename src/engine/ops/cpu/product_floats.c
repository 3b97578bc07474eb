// A panel's product in float32. Narrower weights are widened in registers.
#include "tile.h"

// Load the weights of the inputs `input + which` for a panel, where `input` is even.
INLINE void widen(const char *weights, long input, int which, enum storage storage, floats wide[2]) {
    for (int half = 0; half < 2; half++) {
        if (storage == BFLOAT16) {
            // The second of each pair is read two bytes on. Masking it would take AVX2's last register.
            wide[half] = (floats)(((const words *)(weights + 2 * which))[input + half] << 16);
        } else {
            wide[half] = load_floats(weights, (input + which) * PANEL + half * LANES, storage);
        }
    }
}

INLINE void multiply_tile(const struct tile *tile, int num_rows, enum storage storage) {
    const long in_size = tile->panel.in_size, group_size = storage == FP8 ? tile->panel.group_size : in_size;
    // A few rows have too few sums to hide an addition's latency, so even and odd inputs are summed apart.
    // FP8 is slow enough without. Its sums are then the same in any batch, which its int8 head would magnify.
    const int apart = num_rows <= TILE_ROWS / 2 && storage != FP8 ? num_rows : 0;
    const int is_one_line = 2 * PANEL * bits_of(storage) <= 512;  // of two inputs' weights
    long ahead = tile->ahead;
    const float *x = tile->x;
    const long stride = tile->x_stride;
    if (num_rows == TILE_ROWS) fetch_output(tile, num_rows);
    floats sums[TILE_ROWS][2] = {0}, scales[2] = {1 + (floats){0}, 1 + (floats){0}};
    for (long start = 0, group = 0; start < in_size; start += group_size, group++) {
        if (storage == FP8 && tile->panel.scales) load_scales(&tile->panel, group, scales);
        for (long input = start; input < start + group_size; input += 2) {
#pragma GCC unroll 2
            for (int which = 0; which < 2; which++) {
                if (!which || !is_one_line) __builtin_prefetch(ahead_of(tile, ahead), 0, 2), ahead += tile->ahead_step << is_one_line;
                if (LANES < 16) __asm__ volatile("" ::: "memory");  // or GCC loads early, and spills a sum
                floats weights[2];
                widen(tile->panel.weights, input, which, storage, weights);
                if (storage == FP8) weights[0] *= scales[0], weights[1] *= scales[1];
#pragma GCC unroll 6
                for (int row = 0; row < num_rows; row++) {
                    const float value = (x + input)[row * stride + which];
                    sums[which * apart + row][0] += value * weights[0];
                    sums[which * apart + row][1] += value * weights[1];
                }
            }
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < num_rows; row++) {
        if (apart) sums[row][0] += sums[row + apart][0], sums[row][1] += sums[row + apart][1];
        store_row(tile, row, sums[row][0], sums[row][1]);
    }
}

void multiply_floats(struct tile tile, long num_rows) {
    switch (tile.panel.storage) {
        case BFLOAT16: FOR_EACH_TILE(multiply_tile, TILE_ROWS, tile.panel.in_size, BFLOAT16); break;
        case FLOAT16: FOR_EACH_TILE(multiply_tile, TILE_ROWS, tile.panel.in_size, FLOAT16); break;
        case FP8: FOR_EACH_TILE(multiply_tile, TILE_ROWS, tile.panel.in_size, FP8); break;
        default: FOR_EACH_TILE(multiply_tile, TILE_ROWS, tile.panel.in_size, FLOAT32);
    }
}

INLINE void multiply_panels(const struct tile *tiles, long count, enum storage storage) {
    const long input_bytes = PANEL * bits_of(storage) / 8;
    floats sums[ROW_PANELS][2] = {0};
    for (long input = 0; input < tiles->panel.in_size; input += 2) {
        FOR_EACH_PANEL {
            fetch_stream(tiles[at].panel.weights + input * input_bytes, 2 * input_bytes);
#pragma GCC unroll 2
            for (int which = 0; which < 2; which++) {
                floats weights[2];
                widen(tiles[at].panel.weights, input, which, storage, weights);
                sums[at][0] += tiles->x[input + which] * weights[0], sums[at][1] += tiles->x[input + which] * weights[1];
            }
        }
    }
    FOR_EACH_PANEL store_row(tiles + at, 0, sums[at][0], sums[at][1]);
}

void multiply_row_floats(const struct tile *tiles, long count) {
    if (tiles->panel.storage == BFLOAT16) multiply_panels(tiles, count, BFLOAT16);
    else if (tiles->panel.storage == FLOAT16) multiply_panels(tiles, count, FLOAT16);
    else multiply_panels(tiles, count, FLOAT32);
}
