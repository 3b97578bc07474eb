// What the products of all kinds of weights share: a few rows times one panel.
#include <string.h>

#include "matrix.h"
#include "amx.h"

#define TILE_ROWS 6  // 12 sums, 2 weights and an input fill AVX2's 16 registers

#ifdef __SSE4A__
#define IS_AMD 1
#else
#define IS_AMD 0
#endif
// From Zen 4 on, the processor's own prefetcher streams one panel faster than ours, if there is little arithmetic.
#define PREFETCHES_BY_ITSELF (LANES == 16 && IS_AMD)
#define STREAM_LEAD (LANES == 16 && IS_AMD ? 2048 : 1024)  // bytes, by which one row's prefetches are ahead
// A Xeon's core reads a third faster if the next panel is prefetched in several places at once.
#define NUM_STREAMS (LANES == 16 && !IS_AMD ? 4 : 1)

struct tile {
    struct matrix panel;  // its arrays begin at this panel
    float *output;
    const float *x;
    const char *next;  // panel, of which this tile prefetches its share, from the byte `ahead` on
    long ahead, ahead_step, stream_bytes, output_stride, x_stride, num_columns;
    int adds;  // to what `output` holds
};

void multiply_floats(struct tile tile, long num_rows);
void multiply_bfloat16(struct tile tile, long num_rows);
void multiply_bytes(struct tile tile, long num_rows);
void multiply_row_floats(const struct tile *tiles, long count);
void multiply_row_bfloat16(const struct tile *tiles, long count);
void multiply_row_bytes(const struct tile *tiles, long count);
void round_to_bytes(const struct matrix *matrix, float *rounded, const float *inputs, long start, long count);

INLINE void load_scales(const struct matrix *panel, long group, floats scales[2]) {
    for (int half = 0; half < 2; half++) {
        const long at = group * PANEL + half * LANES;
        scales[half] = panel->scale_storage == BFLOAT16  ? load_floats(panel->scales, at, BFLOAT16)
                       : panel->scale_storage == FLOAT16 ? load_floats(panel->scales, at, FLOAT16)
                                                         : load_floats(panel->scales, at, FLOAT32);
    }
}

INLINE void store_row(const struct tile *tile, int row, floats low, floats high) {
    floats result[2] = {low, high};
    for (int half = 0; half < 2; half++) {
        if (tile->panel.row_scales) result[half] *= ((const floats *)tile->panel.row_scales)[half];
        if (tile->panel.bias) result[half] += ((const floats *)tile->panel.bias)[half];
    }
    float *target = tile->output + row * tile->output_stride;
    if (tile->num_columns >= PANEL) {
        if (tile->adds) result[0] += ((floats *)target)[0], result[1] += ((floats *)target)[1];
        ((floats *)target)[0] = result[0], ((floats *)target)[1] = result[1];
    } else {
        float columns[PANEL];
        memcpy(columns, result, sizeof columns);
        for (long at = 0; at < tile->num_columns; at++) target[at] = tile->adds ? target[at] + columns[at] : columns[at];
    }
}

// Return what to prefetch once `done` bytes of the next panel have been. The streams take turns of two cache lines.
INLINE const char *ahead_of(const struct tile *tile, unsigned long done) {
    if (NUM_STREAMS == 1) return tile->next + done;
    return tile->next + done / 128 % NUM_STREAMS * tile->stream_bytes + done / (128 * NUM_STREAMS) * 128 + done % 128;
}

// Repeat a statement for each `at` of one row's `count` panels, unrolled so that their sums are in registers.
#define FOR_EACH_PANEL _Pragma("GCC unroll 4") for (int at = 0; at < ROW_PANELS; at++) if (at < count)

// Prefetch a little ahead of `bytes` that one row is about to be multiplied by.
INLINE void fetch_stream(const void *weights, long bytes) {
    for (long at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)weights + STREAM_LEAD + at, 0, 2);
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

// Call `multiply(&tile, rows, ...)` on `num_rows` rows, in tiles of up to `max_rows`: 1 to 6. Each size gets
// code of its own, with its sums in registers. A tile prefetches `num_steps` times.
#define FOR_EACH_TILE(multiply, max_rows, num_steps, ...)                                                      \
    do {                                                                                                       \
        const long panel_bytes = tile.panel.in_size * PANEL * bits_of(tile.panel.storage) / 8;                 \
        const long num_prefetches = (num_steps) * ((num_rows + (max_rows) - 1) / (max_rows));                  \
        tile.ahead_step = (panel_bytes + num_prefetches - 1) / num_prefetches;                                 \
        for (long rows; num_rows > 0; num_rows -= rows) {                                                      \
            rows = num_rows >= (max_rows) ? (max_rows) : num_rows;                                             \
            if (rows == (max_rows)) multiply(&tile, max_rows, __VA_ARGS__);                                    \
            else if (rows == 1) multiply(&tile, 1, __VA_ARGS__);                                               \
            else if ((max_rows) > 2 && rows == 2) multiply(&tile, 2, __VA_ARGS__);                             \
            else if ((max_rows) > 3 && rows == 3) multiply(&tile, 3, __VA_ARGS__);                             \
            else if ((max_rows) > 4 && rows == 4) multiply(&tile, 4, __VA_ARGS__);                             \
            else if ((max_rows) > 5 && rows == 5) multiply(&tile, 5, __VA_ARGS__);                             \
            tile.output += rows * tile.output_stride, tile.x += rows * tile.x_stride;                          \
            tile.ahead += (num_steps) * tile.ahead_step;                                                       \
        }                                                                                                      \
    } while (0)
