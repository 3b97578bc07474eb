// Paged attention for sequences with one query (decodes). Reading the KV pool is the bottleneck.
#include <math.h>
#include <omp.h>
#include <string.h>

#include "paged.h"

#define WIDTH (LANES == 16 ? 4 : 8)  // vectors of the output that one pass over the values makes

struct group {  // the query heads of one token that share a KV head
    float *output;
    const float *queries, *sinks;
    struct paged kv;
    struct bias bias;
    long size, start, end;
    long position;  // of the token, if there is a bias
    float scale, soft_cap;
};

INLINE void fetch(const char *pool, long offset, long size, long item_bytes) {
    for (long i = 0; i < size * item_bytes; i += 64) __builtin_prefetch(pool + offset * item_bytes + i, 0, 2);
}

// Lane i of the result is the sum of all of parts[i]. Each round adds neighbouring lanes of two vectors.
INLINE floats lane_sums(floats parts[LANES]) {
    words evens;
    for (int lane = 0; lane < LANES; lane++) evens[lane] = 2 * lane;
#pragma GCC unroll 4
    for (int count = LANES / 2; count > 0; count /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < count; i++)
            parts[i] = __builtin_shuffle(parts[2 * i], parts[2 * i + 1], evens) +
                       __builtin_shuffle(parts[2 * i], parts[2 * i + 1], evens + 1);
    return parts[0];
}

// Return the dot products of `query` with LANES keys.
INLINE floats score(const float *query, const void *keys, const long *offsets, long head_size, enum storage storage) {
    floats parts[LANES] = {0};
    long dim = 0;
    for (; dim + LANES <= head_size; dim += LANES)
#pragma GCC unroll 16
        for (int key = 0; key < LANES; key++)
            parts[key] += *(const floats *)(query + dim) * load_floats(keys, offsets[key] + dim, storage);
    floats scores = lane_sums(parts);
    for (; dim < head_size; dim++)
        for (int key = 0; key < LANES; key++) scores[key] += query[dim] * load_float(keys, offsets[key] + dim, storage);
    return scores;
}

// output = (output * decay + weights @ values) * scale, for `width` vectors of the dimensions from `dim` on.
INLINE void add_values(float *output, const void *values, long dim, const long *offsets, const float *weights,
                       long count, float decay, float scale, int width, enum storage storage) {
    output += dim;
    floats sums[8];
#pragma GCC unroll 8
    for (int i = 0; i < width; i++) sums[i] = ((floats *)output)[i] * decay;
    for (long key = 0; key < count; key++)
#pragma GCC unroll 8
        for (int i = 0; i < width; i++) sums[i] += weights[key] * load_floats(values, offsets[key] + dim + i * LANES, storage);
#pragma GCC unroll 8
    for (int i = 0; i < width; i++) ((floats *)output)[i] = sums[i] * scale;
}

INLINE void attend_group(struct group group, long head_size, enum storage storage) {
    const void *keys = group.kv.keys, *values = group.kv.values;
    float top[group.size], total[group.size], weights[TILE_KEYS];
    long offsets[TILE_KEYS], next[TILE_KEYS];
    for (long head = 0; head < group.size; head++)
        top[head] = group.sinks ? group.sinks[head] : -INFINITY, total[head] = group.sinks != NULL;
    memset(group.output, 0, 4 * group.size * head_size);
    if (group.start < group.end) locate(&group.kv, group.start, group.end, next);
    for (long first = group.start; first < group.end; first += TILE_KEYS) {
        const long left = group.end - first, count = left < TILE_KEYS ? left : TILE_KEYS;
        memcpy(offsets, next, sizeof next);
        if (left > TILE_KEYS) locate(&group.kv, first + TILE_KEYS, group.end, next);
        for (long head = 0; head < group.size; head++) {
            float *output = group.output + head * head_size, new_top = top[head], sum = 0;
            for (long key = 0; key < TILE_KEYS; key += LANES) {
                // Each head prefetches part of the next tile, which spreads the loads over this tile's time.
                for (long ahead = key + head; ahead < key + LANES; ahead += group.size) {
                    fetch(keys, next[ahead], head_size, bits_of(storage) / 8);
                    fetch(values, next[ahead], head_size, bits_of(storage) / 8);
                }
                const float *query = group.queries + head * head_size;
                *(floats *)(weights + key) = score(query, keys, offsets + key, head_size, storage) * group.scale;
            }
            // Past `count`, the last key is repeated. So must its bias be, or the maximum could be no real score.
            for (long key = 0; group.bias.table && key < TILE_KEYS; key++)
                weights[key] += bias_at(&group.bias, head, first + (key < count ? key : count - 1) - group.position);
            for (long key = 0; group.soft_cap && key < TILE_KEYS; key++)
                weights[key] = tanhf(weights[key] / group.soft_cap) * group.soft_cap;
#pragma omp simd reduction(max : new_top)
            for (int key = 0; key < TILE_KEYS; key++) new_top = weights[key] > new_top ? weights[key] : new_top;
#pragma omp simd reduction(+ : sum)
            for (int key = 0; key < TILE_KEYS; key++) {
                weights[key] = exponential(weights[key] - new_top);
                sum += key < (int)count ? weights[key] : 0;
            }
            const float decay = exponential(top[head] - new_top);
            top[head] = new_top, total[head] = total[head] * decay + sum;
            const float scale = left <= TILE_KEYS ? 1 / total[head] : 1;
            long dim = 0;
            for (; dim + WIDTH * LANES <= head_size; dim += WIDTH * LANES)
                add_values(output, values, dim, offsets, weights, count, decay, scale, WIDTH, storage);
            for (; dim + LANES <= head_size; dim += LANES)
                add_values(output, values, dim, offsets, weights, count, decay, scale, 1, storage);
            for (; dim < head_size; dim++) {
                float value = output[dim] * decay;
                for (long key = 0; key < count; key++) value += weights[key] * load_float(values, offsets[key] + dim, storage);
                output[dim] = value * scale;
            }
        }
    }
}

// The usual sizes get unrolled code.
INLINE void attend_sized(struct group group, long head_size, enum storage storage) {
    if (head_size == 64) attend_group(group, 64, storage);
    else if (head_size == 128) attend_group(group, 128, storage);
    else attend_group(group, head_size, storage);
}

void attend_decodes(long num_seqs, float *output, const float *queries, const void *keys, const void *values,
                    const int32_t *key_starts, const int32_t *key_ends, const int32_t *block_ids,
                    const int32_t *table_starts, long num_heads, long num_kv_heads, long head_size,
                    long block_size, float scale, float soft_cap, const float *sinks, enum storage storage,
                    const float *bias_table, const int32_t *positions, long bias_reach) {
    const long group_size = num_heads / num_kv_heads;
    // A sequence's KV heads lie side by side, so one thread takes them all if there is work enough.
#pragma omp parallel for schedule(dynamic, num_seqs >= 4 * omp_get_max_threads() ? num_kv_heads : 1)
    for (long task = 0; task < num_seqs * num_kv_heads; task++) {
        const long seq = task / num_kv_heads, kv_head = task % num_kv_heads;
        struct group group = {
            .output = output + task * group_size * head_size,
            .queries = queries + task * group_size * head_size,
            .sinks = sinks ? sinks + kv_head * group_size : NULL,
            .kv = {keys, values, block_ids + table_starts[seq], block_size, num_kv_heads * head_size,
                   kv_head * head_size, storage},
            .bias = bias_of_group(bias_table, bias_reach, kv_head, group_size),
            .position = bias_table ? positions[seq] : 0,
            .size = group_size,
            .start = key_starts[seq],
            .end = key_ends[seq],
            .scale = scale,
            .soft_cap = soft_cap,
        };
        if (storage == FP8) attend_group(group, head_size, FP8);
        else if (storage == BFLOAT16) attend_sized(group, head_size, BFLOAT16);
        else attend_sized(group, head_size, FLOAT32);
    }
}
