// Products with float32 matrices that are not packed: a router's, and LoRA's. interface.py says what each computes.
// Every row takes the same steps in the same order, so its bits do not depend on the other rows.
#include "vectors.h"

#define TILE_ROWS 4
#define TILE_COLUMNS (LANES == 16 ? 4 : 2)  // so that a tile's sums and operands fill the registers
#define BLOCK_ROWS 32                       // of the inputs, which stay in the L2 cache while the weights pass
#define STRIP_VECTORS 8                     // of LoRA's results, which advance together
#define STRIP (STRIP_VECTORS * LANES)

#define FOR_EACH(name, count) _Pragma("GCC unroll 8") for (int name = 0; name < (count); name++)

INLINE long least(long a, long b) { return a < b ? a : b; }

// Load `count` numbers, up to LANES. The other lanes are zero.
INLINE floats load_some(const float *source, long count) {
    if (count == LANES) return *(const floats *)source;
    floats vector = {0};
    memcpy(&vector, source, 4 * count);
    return vector;
}

struct tile {
    const float *rows[TILE_ROWS], *columns[TILE_COLUMNS];
    floats sums[TILE_ROWS][TILE_COLUMNS];
};

// Add the products of the `count` inputs from `first` on to the tile's sums.
INLINE void accumulate(struct tile *tile, long first, long count) {
    floats weights[TILE_COLUMNS];
    FOR_EACH(column, TILE_COLUMNS) weights[column] = load_some(tile->columns[column] + first, count);
    FOR_EACH(row, TILE_ROWS) {
        const floats inputs = load_some(tile->rows[row] + first, count);
        FOR_EACH(column, TILE_COLUMNS) tile->sums[row][column] = multiply_add(inputs, weights[column], tile->sums[row][column]);
    }
}

// Write the results of up to a tile's rows and columns. A tile that is not full repeats its last row or column.
static void multiply_tile(float *output, const float *x, const float *weight, const float *bias, long num_rows,
                          long num_columns, long in_size, long out_size) {
    struct tile tile = {0};
    FOR_EACH(row, TILE_ROWS) tile.rows[row] = x + least(row, num_rows - 1) * in_size;
    FOR_EACH(column, TILE_COLUMNS) tile.columns[column] = weight + least(column, num_columns - 1) * in_size;
    const long num_whole = in_size - in_size % LANES;
    for (long first = 0; first < num_whole; first += LANES) accumulate(&tile, first, LANES);
    if (num_whole < in_size) accumulate(&tile, num_whole, in_size - num_whole);
    FOR_EACH(row, TILE_ROWS) FOR_EACH(column, TILE_COLUMNS) {
        if (row >= num_rows || column >= num_columns) continue;
        float total = bias ? bias[column] : 0;
        for (int lane = 0; lane < LANES; lane++) total += tile.sums[row][column][lane];
        output[row * out_size + column] = total;
    }
}

void multiply_unpacked(long num_rows, float *output, const float *x, const float *weight, const float *bias,
                       long in_size, long out_size) {
#pragma omp parallel for collapse(2) if (num_rows * in_size * out_size > WORTH_THREADS)
    for (long block = 0; block < num_rows; block += BLOCK_ROWS) {
        for (long column = 0; column < out_size; column += TILE_COLUMNS) {
            const float *own_bias = bias ? bias + column : NULL;
            for (long row = block; row < least(block + BLOCK_ROWS, num_rows); row += TILE_ROWS)
                multiply_tile(output + row * out_size + column, x + row * in_size, weight + column * in_size, own_bias,
                              num_rows - row, out_size - column, in_size, out_size);
        }
    }
}

// Add to `count` results the sum of the `rank` rows of `b`, each times its factor.
INLINE void add_strip(float *output, const float *factors, const float *b, long rank, long out_size, long count) {
    float sums[STRIP] = {0};
    if (count == STRIP) {
        floats vectors[STRIP_VECTORS] = {0};
        for (long i = 0; i < rank; i++) {
            const floats *weights = (const floats *)(b + i * out_size);
            FOR_EACH(at, STRIP_VECTORS) vectors[at] = multiply_add(splat(factors[i]), weights[at], vectors[at]);
        }
        FOR_EACH(at, STRIP_VECTORS) ((floats *)sums)[at] = vectors[at];
    } else {
        for (long i = 0; i < rank; i++)
            for (long column = 0; column < count; column++) sums[column] += factors[i] * b[i * out_size + column];
    }
    for (long column = 0; column < count; column++) output[column] += sums[column];
}

// `low_rank` is [rows, slots, rank], and `b` is [slots, rank, out_size]. `is_other_slot` is [rows, slots].
void add_lora(long num_rows, float *output, const float *low_rank, const float *b, const char *is_other_slot,
              long output_stride, long slots_stride, long num_slots, long rank, long out_size) {
#pragma omp parallel for if (num_rows * rank * out_size > WORTH_THREADS)
    for (long first = 0; first < out_size; first += STRIP) {
        for (long row = 0; row < num_rows; row++) {
            for (long slot = 0; slot < num_slots; slot++) {
                if (is_other_slot[row * slots_stride + slot]) continue;
                const float *factors = low_rank + (row * num_slots + slot) * rank;
                const float *own_b = b + slot * rank * out_size + first;
                add_strip(output + row * output_stride + first, factors, own_b, rank, out_size, least(STRIP, out_size - first));
            }
        }
    }
}
