// A packed matrix, and its panels' products with rows of float32. packing.py packs it.
// Every kernel adds up a result's terms in the order of the inputs, so a row gets the same bits in any batch.
#pragma once
#include "storage.h"

#define PANEL (2 * LANES)  // columns of the result that one pass makes
#ifdef __AMX_BF16__
#define ROW_UNIT 32               // whole tiles
#define BLOCK_BYTES (1100 << 10)  // of input rows, which then stay in the L2 cache
#else
#define ROW_UNIT 12
#define BLOCK_BYTES (384 << 10)
#endif
#ifdef __SSE4A__
#define IS_AMD 1
#else
#define IS_AMD 0
#endif
// The panels that one row is multiplied by side by side. An Intel core reads several streams faster than one. With
// narrow vectors, one panel has too few sums to hide an addition's latency.
#ifndef ROW_PANELS  // the tests set it, to run other processors' forms
#define ROW_PANELS (!IS_AMD ? 4 : LANES == 16 ? 1 : 2)
#endif
#define MIN_BLOCK_ROWS 96    // fewer would read the weights too often
#define MAX_BLOCK_ROWS 3072  // a panel's sums for all of them are on the stack
#define SPARE_ROWS 15        // past the last of the rounded rows, which AMX may read

// Each array is a list of panels, in which the PANEL results' numbers lie together. All but `weights` may be null.
// A word of bfloat16 weights is two inputs' for one result. codes.h has the layout of integers, and
// QuantizedWeight says what the other arrays mean.
struct matrix {
    const char *weights, *scales, *offsets, *super_scales, *super_offsets;
    const int8_t *zeros;  // less the usual zero point
    const float *row_scales, *bias;
    long in_size, out_size;       // `in_size` is even
    long group_size, super_size;  // powers of two, if there are such scales
    long storage, scale_storage, super_storage;
    long usual_zero;   // the unpacked code whose value is 0
    long rounds_rows;  // the inputs are first rounded: to 8 bits for integer weights, else to bfloat16
    long is_rotated;   // so must the inputs be
    long stays_cached;  // see cache_room.py
};

static inline int multiplies_bytes(const struct matrix *matrix) { return matrix->storage >= INT8; }
static inline long num_panels(const struct matrix *matrix) { return (matrix->out_size + PANEL - 1) / PANEL; }

// Count the inputs that share a scale when they are rounded to 8 bits. Longer blocks are faster, but an outlier then
// coarsens more inputs, unless the rotation has spread it or the weights are far coarser anyway.
static inline long block_size(const struct matrix *matrix) {
    const long longest = matrix->is_rotated || matrix->storage == NESTED ? 128 : matrix->scales || matrix->storage != INT8 ? 32 : 64;
    const long sizes = longest | (matrix->storage == NESTED ? matrix->super_size : matrix->group_size);
    return sizes & -sizes;  // the largest power of two that divides both
}

// Count the rows, of `num_inputs` each, that are multiplied by all panels before the next ones are.
static inline long rows_in_block(const struct matrix *matrix, long num_inputs) {
    const long count = BLOCK_BYTES / (num_inputs * (matrix->rounds_rows ? 2 : 4)) / ROW_UNIT * ROW_UNIT;
    if (count > MAX_BLOCK_ROWS) return MAX_BLOCK_ROWS;
    return count < MIN_BLOCK_ROWS ? MIN_BLOCK_ROWS : count;
}

// Return the stride for rows of `size` floats: an odd number of cache lines, so that they do not compete for the same sets.
static inline long spread_stride(long size) { return ((size + 15) / 16 | 1) * 16; }

// Write a row's `count` inputs from `start` on to its `rounded` form. Unless that is float32, it takes at most half
// of the row's size. A part of a row is whole blocks.
void round_inputs(const struct matrix *matrix, float *rounded, const float *inputs, long start, long count);

// Rows for one panel. The strides are in floats.
struct operands {
    float *output;  // at the panel's first column
    const float *x;
    long output_stride, x_stride, num_rows;
    long first_input, num_inputs;  // any but a row's first slice goes on from the sums in `output`
};

// Multiply by a panel, and prefetch the `next`. Past the matrix's panels come the next expert's.
void multiply_panel(const struct matrix *matrix, long panel, long next, struct operands operands);

// Say whether `multiply_row` takes this matrix.
int has_row_kernel(const struct matrix *matrix);

// Multiply one row by up to ROW_PANELS panels side by side: the `first`, and those that are multiples of `distance` after
// it. `output` is the whole row's.
void multiply_row(const struct matrix *matrix, long first, long distance, float *output, const float *x);
