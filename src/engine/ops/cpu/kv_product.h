// Attention's two matrix products: queries with a strip of keys, and weights with a strip of values.
//
// Each result is one chain of additions down the strip, whatever the shape of the block that computes it.
#include "kv_tile.h"
#include "amx.h"

#define BLOCK_ROWS (LANES == 16 ? 6 : 3)       // whose sums for one strip fill the registers
#define LINES_PER_STEP (LANES == 16 ? 2 : 1)  // that are fetched ahead
#define AMX_SIZE 32                            // the rows of a pass, its columns, and the bfloat16 of one of its steps

// The product of some rows of `factors` with one strip. The strides count words.
struct product {
    word *sums;
    const word *factors;
    long num_rows;
    long sums_stride, factor_stride;
    long num_vectors, depth;  // of the strip
    int adds;                 // whether the sums start from their old values
    const strip_row *strip;
    const char *pool;  // in place of `strip`, the rows can lie at these `offsets` from here
    const long *offsets;
};

// The constants for which a block's code is compiled.
struct block {
    int num_rows, num_vectors;
    int in_pairs;
    int reads_pool;
    enum storage storage;  // of the pool, if it is read
};

// GCC copies sums of the type `floats`, which may be unaligned and may alias, between registers at each step of a loop.
typedef float plain_floats __attribute__((vector_size(4 * LANES)));

INLINE plain_floats add_product(plain_floats sums, words terms, word factor, int in_pairs) {
#if MULTIPLIES_BFLOAT16
    if (in_pairs) return add_pairs(sums, terms, factor);
#endif
    return multiply_add((floats)terms, (floats)(factor + (words){0}), sums);
}

INLINE words load_terms(const struct product *product, long step, int vector, struct block block) {
    if (!block.reads_pool) return product->strip[step][vector];
    return (words)load_floats(product->pool + product->offsets[step], vector * LANES, block.storage);
}

// Add the products with one row of the strip.
INLINE void add_step(plain_floats sums[][STRIP_VECTORS], const struct product *product, long step, struct block block) {
#pragma GCC unroll 4
    for (int vector = 0; vector < block.num_vectors; vector++) {
        const words terms = in_register(load_terms(product, step, vector, block));
#pragma GCC unroll 6
        for (int row = 0; row < block.num_rows; row++) {
            const word factor = product->factors[row * product->factor_stride + step];
            sums[row][vector] = add_product(sums[row][vector], terms, factor, block.in_pairs);
        }
    }
}

INLINE void multiply_block(const struct product *product, struct block block, struct ahead *ahead) {
    plain_floats sums[BLOCK_ROWS][STRIP_VECTORS];
#pragma GCC unroll 6
    for (int row = 0; row < block.num_rows; row++) {
        const floats *old = (const floats *)(product->sums + row * product->sums_stride);
#pragma GCC unroll 4
        for (int vector = 0; vector < block.num_vectors; vector++)
            sums[row][vector] = product->adds ? old[vector] : splat(0);
    }
    // These are two loops, because with a branch in one, GCC does not keep the sums in their registers.
    const char **lines = ahead->next;
    const long fetching_steps = least(product->depth, (ahead->end - lines) / LINES_PER_STEP);
    ahead->next += LINES_PER_STEP * fetching_steps;
    for (long step = 0; step < fetching_steps; step++) {
        for (int line = 0; line < LINES_PER_STEP; line++) fetch_line(lines[LINES_PER_STEP * step + line]);
        add_step(sums, product, step, block);
    }
    for (long step = fetching_steps; step < product->depth; step++) add_step(sums, product, step, block);
#pragma GCC unroll 6
    for (int row = 0; row < block.num_rows; row++) {
        words *results = (words *)(product->sums + row * product->sums_stride);
#pragma GCC unroll 4
        for (int vector = 0; vector < block.num_vectors; vector++) results[vector] = in_register((words)sums[row][vector]);
    }
}

// Compute all the rows of `product`, in blocks that are otherwise like `block`.
INLINE void multiply_rows(struct product product, struct block block, struct ahead *ahead) {
    block.num_rows = BLOCK_ROWS;
    for (; product.num_rows >= BLOCK_ROWS; product.num_rows -= BLOCK_ROWS) {
        multiply_block(&product, block, ahead);
        product.sums += BLOCK_ROWS * product.sums_stride;
        product.factors += BLOCK_ROWS * product.factor_stride;
    }
#pragma GCC unroll 5
    for (int num_rows = 1; num_rows < BLOCK_ROWS; num_rows++) {
        block.num_rows = num_rows;
        if (product.num_rows == num_rows) multiply_block(&product, block, ahead);
    }
}

INLINE void multiply_strip(struct product product, int in_pairs, struct ahead *ahead) {
    if (product.num_vectors == STRIP_VECTORS) {
        multiply_rows(product, (struct block){.num_vectors = STRIP_VECTORS, .in_pairs = in_pairs}, ahead);
        return;
    }
    if (product.num_vectors >= 2) {
        multiply_rows(product, (struct block){.num_vectors = 2, .in_pairs = in_pairs}, ahead);
        product.sums += 2 * LANES;
        product.strip = (const strip_row *)&product.strip[0][2];
    }
    if (product.num_vectors % 2) multiply_rows(product, (struct block){.num_vectors = 1, .in_pairs = in_pairs}, ahead);
}

static __attribute__((noinline)) void multiply_by_vectors(const struct product *product, int in_pairs, struct ahead *ahead) {
    if (MULTIPLIES_BFLOAT16 && in_pairs) multiply_strip(*product, 1, ahead);
    else multiply_strip(*product, 0, ahead);
}

INLINE struct block block_in_pool(enum storage storage) {
    return (struct block){.num_vectors = STRIP_VECTORS, .reads_pool = 1, .storage = storage};
}

// Multiply with a whole strip that lies in the pool. This is not for bfloat16 that is multiplied in pairs.
static __attribute__((noinline)) void multiply_in_pool(const struct product *product, enum storage storage,
                                                       struct ahead *ahead) {
    if (storage == FP8) multiply_rows(*product, block_in_pool(FP8), ahead);
    else if (storage == BFLOAT16 && !MULTIPLIES_BFLOAT16) multiply_rows(*product, block_in_pool(BFLOAT16), ahead);
    else multiply_rows(*product, block_in_pool(FLOAT32), ahead);
}

#ifdef __AMX_BF16__
// The registers must be shaped for the product's rows. It takes whole steps and whole pairs of vectors.
static void multiply_by_amx(const struct product *product, struct ahead *ahead) {
    const int has_32_rows = product->num_rows > 16;
    for (long vector = 0; vector < product->num_vectors; vector += 2) {
        word *sums = product->sums + vector * LANES;
        if (product->adds) load_sums(sums, 4 * product->sums_stride, has_32_rows);
        else clear_sums();
        for (long step = 0; step < product->depth; step += AMX_SIZE / 2) {
            fetch_lines(ahead, 16);
            ADD_STRIDED_STEP(_tile_dpbf16ps, _tile_loadd, product->factors + step, 4 * product->factor_stride,
                             &product->strip[step][vector], sizeof(strip_row), has_32_rows);
        }
        store_sums(sums, 4 * product->sums_stride, has_32_rows);
    }
}
#endif
