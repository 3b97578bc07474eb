// A packed matrix, and its product with rows of float32. native.py packs it.
#include "vectors.h"

#define PANEL (2 * LANES)        // columns of the result that one pass makes
#define TILE_ROWS 6              // 12 sums, 2 weights and an input fill AVX2's 16 registers
#define BLOCK_BYTES (192 << 10)  // of input rows, which then stay in the L2 cache

enum storage { FLOAT32, BFLOAT16, FLOAT16, FP8, INT8, INT4, FP4 };

// Each array is a list of panels, in which the PANEL results' numbers lie together. All but `weights` may be null.
struct matrix {
    const char *weights, *scales;
    const uint8_t *zeros;
    const float *row_scales, *bias;
    long in_size, out_size, group_size, storage, scale_storage;  // `in_size` is even
};

static inline long num_panels(const struct matrix *matrix) { return (matrix->out_size + PANEL - 1) / PANEL; }

// Integer weights multiply rows that `round_row` has rounded to 8 bits.
static inline int rounds_rows(const struct matrix *matrix) { return matrix->storage >= INT8; }

// Count the tiles of rows that are multiplied by all panels before the next ones are.
static inline long tiles_in_block(long in_size) {
    const long count = BLOCK_BYTES / (4 * TILE_ROWS * in_size);
    return count < 8 ? 8 : count;  // fewer would read the weights too often
}

// Write `row` to `rounded` as int8, and then a scale and a sum for each block. That is less than `row`'s size.
void round_row(const struct matrix *matrix, float *rounded, const float *row);

// Multiply `num_rows` rows by a panel, and prefetch the `next`. Past the matrix's panels come the next expert's.
void multiply_panel(const struct matrix *matrix, long panel, long next, float *output, const float *x, long x_stride,
                    long num_rows);
