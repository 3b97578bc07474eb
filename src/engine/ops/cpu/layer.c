// The ops between a layer's matrix products, in float32. interface.py says what each one computes.
#include <math.h>
#include <string.h>

#include "storage.h"

// Sum the differences from `mean`, or their squares. Two vectors of sums hide an addition's latency.
INLINE float sum_of(const float *x, long size, float mean, int squares) {
    floats sums[2] = {0};
    float total = 0;
    long i = 0;
    for (; i + 2 * LANES <= size; i += 2 * LANES)
        for (int half = 0; half < 2; half++) {
            const floats own = ((const floats *)(x + i))[half] - mean;
            if (squares) sums[half] += own * own;
            else sums[half] += own;
        }
    for (; i < size; i++) total += (x[i] - mean) * (squares ? x[i] - mean : 1);
    for (int lane = 0; lane < LANES; lane++) total += (sums[0] + sums[1])[lane];
    return total;
}

void norm(long num_tokens, float *normed, float *summed, const float *x, const float *residual,
          const float *weight, const float *bias, long num_heads, long size, long x_stride, float eps, int centred,
          float weight_offset) {
#pragma omp parallel for if (num_tokens * num_heads * size > WORTH_THREADS)
    for (long row = 0; row < num_tokens * num_heads; row++) {
        const float *source = x + row / num_heads * x_stride + row % num_heads * size;
        if (residual) {
#pragma omp simd
            for (long i = 0; i < size; i++) summed[row * size + i] = source[i] + residual[row * size + i];
            source = summed + row * size;
        }
        const float mean = centred ? sum_of(source, size, 0, 0) / size : 0;
        const float scale = 1 / sqrtf(sum_of(source, size, mean, 1) / size + eps);
        float *restrict target = normed + row * size;
        for (long i = 0; i < size; i++) target[i] = (source[i] - mean) * scale * (weight[i] + weight_offset);
        for (long i = 0; bias && i < size; i++) target[i] += bias[i];
    }
}

void activate(long num_tokens, float *output, const float *x, long size, int gated, float linear, float cubic) {
#pragma omp parallel for if (num_tokens * size > WORTH_THREADS)
    for (long token = 0; token < num_tokens; token++) {
        const float *source = x + token * size * (gated ? 2 : 1);
        float *target = output + token * size;
#pragma omp simd
        for (long i = 0; i < size; i++) target[i] = times_sigmoid(source[i], linear, cubic);
        if (gated)
            for (long i = 0; i < size; i++) target[i] *= source[size + i];
    }
}

void rotary_table(long num_tokens, float *cos_sin, const int32_t *positions, const float *frequencies, long half, float amplitude) {
#pragma omp parallel for if (num_tokens > 16)
    for (long token = 0; token < num_tokens; token++)
        for (long i = 0; i < half; i++) {
            const float angle = positions[token] * frequencies[i];
            cos_sin[2 * half * token + i] = cosf(angle) * amplitude, cos_sin[2 * half * token + half + i] = sinf(angle) * amplitude;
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

void rotate_and_store(long num_tokens, float *rotated, void *key_cache, void *value_cache, const float *queries,
                      const float *keys, const float *values, const float *cos_sin, const int32_t *slots,
                      long query_stride, long key_stride, long value_stride, long num_heads, long num_kv_heads,
                      long head_size, long half, enum storage storage) {
#pragma omp parallel for if (num_tokens * num_heads * head_size > WORTH_THREADS)
    for (long token = 0; token < num_tokens; token++) {
        const float *angles = cos_sin + token * 2 * half;
        const long slot = slots[token] * num_kv_heads * head_size;
        float *query = rotated + token * num_heads * head_size;
        rotate(query, queries + token * query_stride, angles, num_heads, head_size, half);
        float key[num_kv_heads * head_size];
        rotate(key, keys + token * key_stride, angles, num_kv_heads, head_size, half);
        store_floats(key_cache, slot, key, num_kv_heads * head_size, storage);
        store_floats(value_cache, slot, values + token * value_stride, num_kv_heads * head_size, storage);
    }
}
