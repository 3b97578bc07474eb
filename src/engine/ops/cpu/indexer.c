// The indexer of indexed attention: each query scores its sequence's index keys, and keeps the best.
#include <stdlib.h>

#include "storage.h"

// Copy one head, with its first 2 * `half` numbers rotated.
INLINE void rotate_head(float *target, const float *source, const float *cos_sin, long size, long half,
                        int is_interleaved) {
    for (long pair = 0; pair < half; pair++) {
        const float first = source[is_interleaved ? 2 * pair : pair];
        const float second = source[is_interleaved ? 2 * pair + 1 : half + pair];
        target[pair] = first * cos_sin[pair] - second * cos_sin[half + pair];
        target[half + pair] = second * cos_sin[pair] + first * cos_sin[half + pair];
    }
    memcpy(target + 2 * half, source + 2 * half, (size - 2 * half) * sizeof *source);
}

void store_index_keys(long num_tokens, float *rotated, void *pages, const float *queries, const float *keys,
                      const float *cos_sin, const int32_t *slots, long query_stride, long key_stride,
                      long page_stride, long slot_stride, long page_size, long num_heads, long size, long half,
                      int is_interleaved, enum storage storage) {
#pragma omp parallel for if (num_tokens * num_heads * size > WORTH_THREADS)
    for (long token = 0; token < num_tokens; token++) {
        const float *angles = cos_sin + token * 2 * half;
        for (long head = 0; head < num_heads; head++)
            rotate_head(rotated + (token * num_heads + head) * size, queries + token * query_stride + head * size,
                        angles, size, half, is_interleaved);
        const long slot = slots[token];
        if (slot < 0) continue;
        float key[size];
        rotate_head(key, keys + token * key_stride, angles, size, half, is_interleaved);
        store_floats(pages, slot / page_size * page_stride + slot % page_size * slot_stride, key, size, storage);
    }
}

struct indexer {
    const void *keys;  // the whole pool's
    long num_heads, size, page_stride, slot_stride, page_size;
    enum storage storage;
};

INLINE long slot_of(const int32_t *table, long position, long block_size) {
    return table[position / block_size] * block_size + position % block_size;
}

// Map a score to an integer that sorts in the same order. NaN gets a place too, so counts stay exact.
INLINE int32_t rank_of(float score) {
    const uint32_t bits = (union bits){score}.word;
    const int32_t magnitude = bits & 0x7FFFFFFF;
    return bits >> 31 ? -magnitude : magnitude;
}

// Write the ranks of one query's scores. A vector has one number of each of LANES keys.
static void score_pools(int32_t *ranks, long num_pools, const struct indexer *indexer, const int32_t *table,
                        const float *query, const float *weights) {
    const long size = indexer->size;
    floats columns[size];
    for (long first = 0; first < num_pools; first += LANES) {
        for (long lane = 0; lane < LANES; lane++) {
            const long pool = first + lane < num_pools ? first + lane : first;
            const long page = table[pool / indexer->page_size];
            const long offset = page * indexer->page_stride + pool % indexer->page_size * indexer->slot_stride;
            for (long dim = 0; dim < size; dim++)
                columns[dim][lane] = load_float(indexer->keys, offset + dim, indexer->storage);
        }
        floats scores = {0};
        for (long head = 0; head < indexer->num_heads; head++) {
            const float *own = query + head * size;
            floats sums[4] = {0};  // several, so that no addition waits for the one before
            long dim = 0;
            for (; dim + 4 <= size; dim += 4)
                for (int i = 0; i < 4; i++) sums[i] += own[dim + i] * columns[dim + i];
            for (; dim < size; dim++) sums[0] += own[dim] * columns[dim];
            const floats products = (sums[0] + sums[1]) + (sums[2] + sums[3]);
            const floats positive = (floats)((words)products & (words)(products > 0));
            scores += weights[head] * positive;
        }
        for (long lane = 0; lane < LANES && first + lane < num_pools; lane++)
            ranks[first + lane] = rank_of(scores[lane]);
    }
}

static long count_from(const int32_t *ranks, long num_pools, int32_t least) {
    int32_t count = 0;
    for (long pool = 0; pool < num_pools; pool++) count += ranks[pool] >= least;
    return count;
}

// Write the best pools in rising order. A bisection finds the highest cut-off that keeps `top_k` of them.
static void keep_best(int32_t *best, const int32_t *ranks, long num_pools, long top_k) {
    int64_t low = INT32_MIN;
    int64_t high = (int64_t)INT32_MAX + 1;
    long num_above = 0;  // the ranks from `high` on
    while (high - low > 1) {
        const int64_t middle = low + (high - low) / 2;
        const long count = count_from(ranks, num_pools, middle);
        if (count >= top_k) {
            low = middle;
        } else {
            high = middle;
            num_above = count;
        }
    }
    long ties_left = top_k - num_above;
    for (long pool = 0; pool < num_pools; pool++)
        if (ranks[pool] > low || (ranks[pool] == low && ties_left-- > 0)) *best++ = pool;
}

void choose_keys(long num_tokens, int32_t *slots, int32_t *counts, const float *queries, const float *weights,
                 const void *keys, const int32_t *query_starts, const int32_t *key_ends, const int32_t *block_ids,
                 const int32_t *table_starts, long num_heads, long size, long page_stride, long slot_stride,
                 long page_size, long top_k, long pool_size, enum storage storage) {
    const struct indexer indexer = {keys, num_heads, size, page_stride, slot_stride, page_size, storage};
    const long block_size = page_size * pool_size;
    const long width = (top_k + 1) * pool_size - 1;
#pragma omp parallel for schedule(dynamic) if (num_tokens > 1)
    for (long token = 0; token < num_tokens; token++) {
        counts[token] = 0;
        if (!key_ends[token]) continue;  // a replay's padding, which is in no sequence
        long seq = 0;
        while (query_starts[seq + 1] <= token) seq++;
        const int32_t *table = block_ids + table_starts[seq];
        const long num_pools = key_ends[token] / pool_size;
        int32_t *own = slots + token * width;
        long count = 0;
        long first_unscored = 0;  // the positions from here on are all chosen
        if (num_pools > top_k) {
            int32_t *ranks = malloc((num_pools + top_k) * sizeof *ranks);
            int32_t *best = ranks + num_pools;
            score_pools(ranks, num_pools, &indexer, table, queries + token * num_heads * size, weights + token * num_heads);
            keep_best(best, ranks, num_pools, top_k);
            for (; count < top_k * pool_size; count++)
                own[count] = slot_of(table, best[count / pool_size] * pool_size + count % pool_size, block_size);
            free(ranks);
            first_unscored = num_pools * pool_size;
        }
        for (long position = first_unscored; position < key_ends[token]; position++)
            own[count++] = slot_of(table, position, block_size);
        counts[token] = count;
    }
}
