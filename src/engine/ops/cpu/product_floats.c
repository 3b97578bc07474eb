// A panel's product in float32. Narrower weights are widened in registers.
#include "tile.h"

#define FP8_ROWS 6      // its scales and its widening need registers too
#define WEIGHT_LEAD 512  // bytes, by which a tile of many rows brings its weights from the L2 cache

// Return the first or the second bfloat16 of each word.
INLINE floats of_pairs(const words *pairs, int which) {
#if defined(__AVX2__) && LANES == 8
    // On an Intel core, a shift takes the place of a multiplication, and these do not. No register is free for their constants.
#define LOW_HALVES 0x01008080, 0x05048080, 0x09088080, 0x0D0C8080
#define HIGH_HALVES 0xFFFF0000, 0xFFFF0000, 0xFFFF0000, 0xFFFF0000
    static const words low_halves = {LOW_HALVES, LOW_HALVES};
    static const words high_halves = {HIGH_HALVES, HIGH_HALVES};
    floats result;
    if (which) __asm__("vpand %2, %1, %0" : "=x"(result) : "x"(*pairs), "m"(high_halves));
    else __asm__("vpshufb %2, %1, %0" : "=x"(result) : "x"(*pairs), "m"(low_halves));
    return result;
#else
    if (which) return (floats)(*pairs & 0xFFFF0000);
    return (floats)(*pairs << 16);
#endif
}

// Load half of a panel's weights for the first or the second of the two inputs at `pair`.
INLINE floats widened(const char *pair, int which, int half, enum storage storage) {
    if (storage == BFLOAT16) return of_pairs((const words *)pair + half, which);
    return load_floats(pair, which * PANEL + half * LANES, storage);
}

// Do what `multiply_add` does. The sum keeps its register, where GCC would move the sums about, and spill one.
INLINE floats add_in_place(floats sum, floats a, floats b) {
#ifdef __FMA__
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return multiply_add(a, b, sum);
#endif
}

INLINE void multiply_tile(int num_rows, const struct tile *tile, enum storage storage) {
    const struct matrix *panel = &tile->panel;
    const long pair_bytes = 2 * PANEL * bits_of(storage) / 8;
    const long group_size = storage == FP8 ? panel->group_size : panel->in_size;
    const char *pair = panel->weights;
    struct row_pointers rows = point_at_rows(tile->x, tile->x_stride);
    long ahead = tile->ahead;
    floats sums[TILE_ROWS][2];
    floats scales[2] = {splat(1), splat(1)};
    if (num_rows >= 6) fetch_output(tile, num_rows);
    UNROLLED for (int row = 0; row < num_rows; row++)
        UNROLLED for (int half = 0; half < 2; half++) sums[row][half] = first_sums(tile, row, half);

    for (long group = 0; group < panel->in_size / group_size; group++) {
        if (storage == FP8 && panel->scales)
            UNROLLED for (int half = 0; half < 2; half++)
                scales[half] = load_numbers(panel->scales, group * PANEL + half * LANES, panel->scale_storage);
        for (const char *end = pair + group_size / 2 * pair_bytes; pair < end; pair += pair_bytes) {
            // With more than a few rows, arithmetic is the limit, and one stream is fast enough.
            fetch_lines(num_rows > FEW_ROWS ? tile->next + ahead : ahead_of(tile, ahead), pair_bytes);
            UNROLLED for (long at = 0; num_rows >= 8 && at < pair_bytes; at += 64) __builtin_prefetch(pair + WEIGHT_LEAD + at);
            ahead += tile->ahead_step;
            UNROLLED for (int which = 0; which < 2; which++) {
                floats weights[2];
                UNROLLED for (int half = 0; half < 2; half++) {
                    weights[half] = widened(pair, which, half, storage);
                    if (storage == FP8) weights[half] *= scales[half];
                }
                UNROLLED for (int row = 0; row < num_rows; row++) {
                    const floats value = (floats)(input_of(&rows, row, which) + (words){0});
                    sums[row][0] = add_in_place(sums[row][0], value, weights[0]);
                    sums[row][1] = add_in_place(sums[row][1], value, weights[1]);
                }
            }
            advance(&rows, 2);
        }
    }
    UNROLLED for (int row = 0; row < num_rows; row++) store_row(tile, row, sums[row][0], sums[row][1]);
}

void multiply_floats(struct tile tile, long num_rows) {
    const long num_pairs = tile.panel.in_size / 2;
    switch (tile.panel.storage) {
        case BFLOAT16: FOR_EACH_TILE(multiply_tile, TILE_ROWS, num_pairs, BFLOAT16); break;
        case FLOAT16: FOR_EACH_TILE(multiply_tile, TILE_ROWS, num_pairs, FLOAT16); break;
        case FP8: FOR_EACH_TILE(multiply_tile, FP8_ROWS, num_pairs, FP8); break;
        default: FOR_EACH_TILE(multiply_tile, TILE_ROWS, num_pairs, FLOAT32);
    }
}

INLINE void multiply_panels(const struct tile *tiles, long count, enum storage storage) {
    const long input_bytes = PANEL * bits_of(storage) / 8;
    floats sums[ROW_PANELS][2] = {0};
    for (long input = 0; input < tiles->panel.in_size; input += 2) {
        FOR_EACH_PANEL {
            const char *pair = tiles[at].panel.weights + input * input_bytes;
            fetch_stream(&tiles->panel, pair, 2 * input_bytes);
            UNROLLED for (int which = 0; which < 2; which++) {
                const floats value = splat(tiles->x[input + which]);
                UNROLLED for (int half = 0; half < 2; half++)
                    sums[at][half] = multiply_add(value, widened(pair, which, half, storage), sums[at][half]);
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
