// The ops between a layer's matrix products, in float32. interface.py says what each one computes.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define WORTH_THREADS 16384  // numbers; fewer are done before another thread has started
#define TILE_KEYS 64
#define KEYS_AHEAD 6

// libm's expf is a call, which keeps a loop from using vectors. This is 2^n times a Taylor series.
INLINE float exponential(float x) {
    x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    union { float value; uint32_t bits; } power = {x * 1.44269504f + 12582912.0f};  // n is now in the low bits
    float n = power.value - 12582912.0f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    power.bits = (power.bits + 127) << 23;
    float tail = 1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)));
    return power.value * (1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * tail))));
}

void norm(float *normed, float *summed, const float *x, const float *residual, const float *weight,
          const float *bias, long num_tokens, long num_heads, long size, long x_stride, float eps, int centred,
          float weight_offset) {
#pragma omp parallel for if (num_tokens * num_heads * size > WORTH_THREADS)
    for (long row = 0; row < num_tokens * num_heads; row++) {
        const float *source = x + row / num_heads * x_stride + row % num_heads * size;
        if (residual) {
#pragma omp simd
            for (long i = 0; i < size; i++) summed[row * size + i] = source[i] + residual[row * size + i];
            source = summed + row * size;
        }
        float mean = 0, squares = 0;
        if (centred) {
#pragma omp simd reduction(+ : mean)
            for (long i = 0; i < size; i++) mean += source[i];
            mean /= size;
        }
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < size; i++) squares += (source[i] - mean) * (source[i] - mean);
        float scale = 1 / sqrtf(squares / size + eps);
        for (long i = 0; i < size; i++)
            normed[row * size + i] = (source[i] - mean) * scale * (weight[i] + weight_offset) + (bias ? bias[i] : 0);
    }
}

// x * sigmoid(linear * x + cubic * x^3), which is SiLU or the tanh form of GELU.
void activate(float *output, const float *x, long num_tokens, long size, int gated, float linear, float cubic) {
#pragma omp parallel for if (num_tokens * size > WORTH_THREADS)
    for (long token = 0; token < num_tokens; token++) {
        const float *source = x + token * size * (gated ? 2 : 1);
        float *target = output + token * size;
#pragma omp simd
        for (long i = 0; i < size; i++)
            target[i] = source[i] / (1 + exponential(-source[i] * (linear + cubic * source[i] * source[i])));
        if (gated)
            for (long i = 0; i < size; i++) target[i] *= source[size + i];
    }
}

static void rotate(float *target, const float *source, const float *cos_sin, long num_heads, long head_size,
                   long half) {
    for (long head = 0; head < num_heads; head++, target += head_size, source += head_size) {
#pragma omp simd
        for (long i = 0; i < half; i++) {
            target[i] = source[i] * cos_sin[i] - source[half + i] * cos_sin[half + i];
            target[half + i] = source[half + i] * cos_sin[i] + source[i] * cos_sin[half + i];
        }
        memcpy(target + 2 * half, source + 2 * half, 4 * (head_size - 2 * half));
    }
}

void rotate_and_store(float *rotated, float *key_cache, float *value_cache, const float *queries,
                      const float *keys, const float *values, const float *cos_sin, const int32_t *slots,
                      long query_stride, long key_stride, long value_stride, long num_tokens, long num_heads,
                      long num_kv_heads, long head_size, long half) {
#pragma omp parallel for if (num_tokens * num_heads * head_size > WORTH_THREADS)
    for (long token = 0; token < num_tokens; token++) {
        const float *angles = cos_sin + token * 2 * half;
        const long slot = slots[token] * num_kv_heads * head_size;
        float *query = rotated + token * num_heads * head_size;
        rotate(query, queries + token * query_stride, angles, num_heads, head_size, half);
        rotate(key_cache + slot, keys + token * key_stride, angles, num_kv_heads, head_size, half);
        memcpy(value_cache + slot, values + token * value_stride, 4 * num_kv_heads * head_size);
    }
}

INLINE void fetch(const float *row, long size) {
    for (long i = 0; i < size; i += 16) __builtin_prefetch(row + i, 0, 2);
}

struct group {  // the query heads of one token that share a KV head
    float *output;
    const float *queries, *keys, *values;
    const int32_t *table;
    long size, start, end, block_size, slot_size;
    float scale, soft_cap;
};

INLINE void attend_group(struct group group, long head_size) {
    float weights[group.size][TILE_KEYS], top[group.size], total[group.size];
    for (long head = 0; head < group.size; head++) top[head] = -INFINITY, total[head] = 0;
    memset(group.output, 0, 4 * group.size * head_size);
    for (long first = group.start; first < group.end; first += TILE_KEYS) {
        const long left = group.end - first, count = left < TILE_KEYS ? left : TILE_KEYS;
        long offsets[TILE_KEYS + KEYS_AHEAD], block = first / group.block_size, within = first % group.block_size;
        for (long key = 0; key < count + KEYS_AHEAD; key++) {
            offsets[key] = key < left ? (group.table[block] * group.block_size + within) * group.slot_size : 0;
            if (++within == group.block_size) within = 0, block++;
        }
        for (long key = 0; key < count; key++) {
            fetch(group.keys + offsets[key + KEYS_AHEAD], head_size);
            fetch(group.values + offsets[key], head_size);
            for (long head = 0; head < group.size; head++) {
                const float *query = group.queries + head * head_size, *row = group.keys + offsets[key];
                float score = 0;
#pragma omp simd reduction(+ : score)
                for (long i = 0; i < head_size; i++) score += query[i] * row[i];
                score *= group.scale;
                weights[head][key] = group.soft_cap ? tanhf(score / group.soft_cap) * group.soft_cap : score;
            }
        }
        for (long head = 0; head < group.size; head++) {
            float *weight = weights[head], *output = group.output + head * head_size;
            float new_top = top[head], sum = 0, sums[head_size];
#pragma omp simd reduction(max : new_top)
            for (long key = 0; key < count; key++) new_top = weight[key] > new_top ? weight[key] : new_top;
#pragma omp simd reduction(+ : sum)
            for (long key = 0; key < count; key++) sum += weight[key] = exponential(weight[key] - new_top);
            const float decay = exponential(top[head] - new_top);
            top[head] = new_top, total[head] = total[head] * decay + sum;
            for (long i = 0; i < head_size; i++) sums[i] = output[i] * decay;
            for (long key = 0; key < count; key++)
#pragma omp simd
                for (long i = 0; i < head_size; i++) sums[i] += weight[key] * group.values[offsets[key] + i];
            const float scale = left <= TILE_KEYS ? 1 / total[head] : 1;
            for (long i = 0; i < head_size; i++) output[i] = sums[i] * scale;
        }
    }
}

// For the queries of the first `num_seqs` sequences. The pool is read where it lies.
void attend(float *output, const float *queries, const float *keys, const float *values,
            const int32_t *query_starts, const int32_t *key_starts, const int32_t *key_ends,
            const int32_t *block_ids, const int32_t *table_starts, long num_seqs, long num_heads,
            long num_kv_heads, long head_size, long block_size, float scale, float soft_cap) {
    const long group_size = num_heads / num_kv_heads;
#pragma omp parallel for schedule(dynamic)
    for (long task = 0; task < query_starts[num_seqs] * num_kv_heads; task++) {
        const long token = task / num_kv_heads, kv_head = task % num_kv_heads;
        long seq = token < num_seqs ? token : num_seqs - 1;  // each sequence has at least one query
        while (query_starts[seq] > token) seq--;
        struct group group = {
            .output = output + task * group_size * head_size,
            .queries = queries + task * group_size * head_size,
            .keys = keys + kv_head * head_size,
            .values = values + kv_head * head_size,
            .table = block_ids + table_starts[seq],
            .size = group_size,
            .start = key_starts[token],
            .end = key_ends[token],
            .block_size = block_size,
            .slot_size = num_kv_heads * head_size,
            .scale = scale,
            .soft_cap = soft_cap,
        };
        switch (head_size) {  // the usual sizes get unrolled code
            case 64: attend_group(group, 64); break;
            case 128: attend_group(group, 128); break;
            default: attend_group(group, head_size);
        }
    }
}
