// A packed matrix, and its panels' products with rows of float32. packing.py packs it.
#include "storage.h"

#define PANEL (2 * LANES)  // columns of the result that one pass makes
#ifdef __AMX_BF16__
#define ROW_UNIT 32               // whole tiles
#define BLOCK_BYTES (1100 << 10)  // of input rows, which then stay in the L2 cache
#else
#define ROW_UNIT 12
#define BLOCK_BYTES (384 << 10)
#endif
#define ROW_PANELS 4   // a core's prefetcher reads several streams faster than one
#define SPARE_ROWS 15  // past the last of the rounded rows, which AMX may read

// Each array is a list of panels, in which the PANEL results' numbers lie together. All but `weights` may be null.
// A word of bfloat16 weights is two inputs' for one result, and a word of integers is four or eight.
struct matrix {
    const char *weights, *scales;
    const uint8_t *zeros;
    const float *row_scales, *bias;
    long in_size, out_size, group_size, storage, scale_storage;  // `in_size` is even
    long rounds_rows;  // the inputs are first rounded: to 8 bits for integer weights, else to bfloat16
    long widens;       // the weights are int8, but are multiplied as bfloat16; `linear` decides
};

static inline int multiplies_bytes(const struct matrix *matrix) { return matrix->storage >= INT8 && !matrix->widens; }
static inline long num_panels(const struct matrix *matrix) { return (matrix->out_size + PANEL - 1) / PANEL; }

// Count the rows, of `num_inputs` each, that are multiplied by all panels before the next ones are.
static inline long rows_in_block(const struct matrix *matrix, long num_inputs) {
    const long count = BLOCK_BYTES / (num_inputs * (matrix->rounds_rows ? 2 : 4)) / ROW_UNIT * ROW_UNIT;
    return count < 96 ? 96 : count;  // fewer would read the weights too often
}

// Write a row's `count` inputs from `start` on to its `rounded` form, which takes at most half of the row's size.
// A part of a row begins at a multiple of 64.
void round_inputs(const struct matrix *matrix, float *rounded, const float *inputs, long start, long count);

// Rows for one panel. The strides are in floats.
struct operands {
    float *output;  // at the panel's first column
    const float *x;
    long output_stride, x_stride, num_rows;
    long first_input, num_inputs;  // any but a row's first slice adds to `output`
};

// Multiply by a panel, and prefetch the `next`. Past the matrix's panels come the next expert's.
void multiply_panel(const struct matrix *matrix, long panel, long next, struct operands operands);

// Multiply one row by `count` panels side by side, up to ROW_PANELS. Their results lie end to end in `output`.
void multiply_row(const struct matrix *matrix, const long *panels, long count, float *output, const float *x);
