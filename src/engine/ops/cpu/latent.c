// Latent attention: the write to the KV pool, and decodes. A row of the pool is a latent and then a rotary key.
#include <math.h>
#include <omp.h>
#include <stdlib.h>

#include "rows.h"

#define MIN_SPLIT 256  // keys; fewer do not repay setting up the rows

// Rotate the pairs of `source`, and write them in halves.
INLINE void rotate_pairs(float *restrict target, const float *source, const float *cos_sin, long half, int is_interleaved) {
    for (long pair = 0; pair < half; pair++) {
        const float first = source[is_interleaved ? 2 * pair : pair];
        const float second = source[is_interleaved ? 2 * pair + 1 : half + pair];
        target[pair] = first * cos_sin[pair] - second * cos_sin[half + pair];
        target[half + pair] = second * cos_sin[pair] + first * cos_sin[half + pair];
    }
}

void store_latents(long num_tokens, float *rotated, void *pool, const float *queries, const float *latents,
                   const float *keys, const float *cos_sin, const int32_t *slots, long query_stride, long head_stride,
                   long latent_stride, long key_stride, long num_heads, long latent_size, long rotary_size,
                   int is_interleaved, enum storage storage) {
#pragma omp parallel for if (num_tokens * num_heads * rotary_size > WORTH_THREADS)
    for (long token = 0; token < num_tokens; token++) {
        const float *angles = cos_sin + token * rotary_size;
        for (long head = 0; head < num_heads; head++)
            rotate_pairs(rotated + (token * num_heads + head) * rotary_size,
                         queries + token * query_stride + head * head_stride, angles, rotary_size / 2, is_interleaved);
        float key[rotary_size];
        rotate_pairs(key, keys + token * key_stride, angles, rotary_size / 2, is_interleaved);
        const long row = slots[token] * (latent_size + rotary_size);
        store_floats(pool, row, latents + token * latent_stride, latent_size, storage);
        store_floats(pool, row + latent_size, key, rotary_size, storage);
    }
}

// Attend `count` heads of one token to the keys from `start` to `end`. They all share the pool's rows.
static void attend_heads(float *output, float *log_sums, const float *queries, long count, const struct paged *kv,
                         long start, long end, float scale) {
    struct row rows[MAX_ROWS];
    for (long head = 0; head < count; head++)
        rows[head] = (struct row){
            .query = queries + head * kv->head_size,
            .output = output + head * kv->head_size,
            .log_sum = log_sums ? log_sums + head : NULL,
            .start = start,
            .end = end,
        };
    attend_rows(rows, count, kv, &(struct scoring){.scale = scale});
}

// Sum one head's results for its `num_splits` ranges of keys, which lie `stride` heads apart, by their shares of the softmax.
static void merge_splits(float *output, const float *parts, const float *log_sums, long num_splits, long stride, long size) {
    float top = -INFINITY, total = 0;
    for (long split = 0; split < num_splits; split++) top = fmaxf(top, log_sums[split * stride]);
    memset(output, 0, 4 * size);
    if (top == -INFINITY) return;  // it sees no key
    for (long split = 0; split < num_splits; split++) total += expf(log_sums[split * stride] - top);
    for (long split = 0; split < num_splits; split++) {
        const float share = expf(log_sums[split * stride] - top) / total;
        for (long dim = 0; dim < size; dim++) output[dim] += share * parts[split * stride * size + dim];
    }
}

// `queries` and `output` are as wide as the pool's rows. With fewer tasks than threads, each context is split.
void attend_latent_decodes(long num_seqs, float *output, const float *queries, const void *pool, const int32_t *key_starts,
                           const int32_t *key_ends, const int32_t *block_ids, const int32_t *table_starts, long num_heads,
                           long size, long block_size, float scale, enum storage storage) {
    if (!num_seqs) return;
    const long num_groups = divide_up(num_heads, MAX_ROWS);
    const long num_rows = num_seqs * num_heads;
    long longest = 0;
    for (long seq = 0; seq < num_seqs; seq++)
        if (key_ends[seq] - key_starts[seq] > longest) longest = key_ends[seq] - key_starts[seq];
    long num_splits = omp_get_max_threads() / (num_seqs * num_groups);
    if (num_splits > longest / MIN_SPLIT) num_splits = longest / MIN_SPLIT;
    float *parts = num_splits > 1 ? malloc(4 * num_splits * num_rows * (size + 1)) : NULL;
    float *log_sums = parts ? parts + num_splits * num_rows * size : NULL;
    if (!parts) num_splits = 1;
#pragma omp parallel for collapse(3) schedule(dynamic)
    for (long seq = 0; seq < num_seqs; seq++)
        for (long split = 0; split < num_splits; split++)
            for (long first = 0; first < num_heads; first += MAX_ROWS) {
                const struct paged kv = {.keys = pool, .values = pool, .table = block_ids + table_starts[seq],
                                         .block_size = block_size, .slot_size = size, .head_size = size, .storage = storage};
                const long length = key_ends[seq] - key_starts[seq];
                const long start = key_starts[seq] + length * split / num_splits;
                const long end = key_starts[seq] + length * (split + 1) / num_splits;
                const long row = seq * num_heads + first, part = split * num_rows + row;
                const long count = least(num_heads - first, MAX_ROWS);
                attend_heads((parts ? parts : output) + part * size, parts ? log_sums + part : NULL, queries + row * size,
                             count, &kv, start, end, scale);
            }
    if (!parts) return;
#pragma omp parallel for
    for (long row = 0; row < num_rows; row++)
        merge_splits(output + row * size, parts + row * size, log_sums + row, num_splits, num_rows, size);
    free(parts);
}
