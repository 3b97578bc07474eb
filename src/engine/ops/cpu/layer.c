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
    return total + sum_of_lanes(sums[0] + sums[1]);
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

// The factor by which an RMSNorm multiplies `x`, before its weights.
INLINE float inverse_rms(const float *x, long size, float eps) { return 1 / sqrtf(sum_of(x, size, 0, 1) / size + eps); }

// `second` and the two branches' weights are null for a block of one branch. So are the unused norms' pointers.
void sandwich_norm(long num_tokens, float *total, const float *residual, const float *after, const float *scale,
                   const float *first, const float *second, const float *first_weight, const float *second_weight,
                   float *normed_0, float *normed_1, float *normed_2, const float *before_0, const float *before_1,
                   const float *before_2, long size, float eps) {
    float *const normed[] = {normed_0, normed_1, normed_2};
    const float *const before[] = {before_0, before_1, before_2};
    const float layer_scale = scale ? *scale : 1;
#pragma omp parallel for if (num_tokens * size > WORTH_THREADS)
    for (long start = 0; start < num_tokens * size; start += size) {
        const float *x = first + start;
        float *sum = total + start;
        if (second) {
            const float first_factor = inverse_rms(x, size, eps);
            const float second_factor = inverse_rms(second + start, size, eps);
#pragma omp simd
            for (long i = 0; i < size; i++)
                sum[i] = x[i] * first_factor * first_weight[i] + second[start + i] * second_factor * second_weight[i];
            x = sum;
        }
        const float output_factor = inverse_rms(x, size, eps);
#pragma omp simd
        for (long i = 0; i < size; i++) sum[i] = (residual[start + i] + x[i] * output_factor * after[i]) * layer_scale;
        const float sum_factor = inverse_rms(sum, size, eps);
        for (int reader = 0; reader < 3 && before[reader]; reader++) {
#pragma omp simd
            for (long i = 0; i < size; i++) normed[reader][start + i] = sum[i] * sum_factor * before[reader][i];
        }
    }
}

void activate(long num_tokens, float *output, const float *x, const float *rest, long size, long x_stride,
              long rest_stride, float linear, float cubic, enum form form) {
#pragma omp parallel for if (num_tokens * size > WORTH_THREADS)
    for (long token = 0; token < num_tokens; token++) {
        float *target = memcpy(output + token * size, x + token * x_stride, 4 * size);
        activate_values(target, size, form, linear, cubic);
        if (rest)
            for (long i = 0; i < size; i++) target[i] *= rest[token * rest_stride + i];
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

// What happens to the heads of one projection: an RMSNorm if there is a `weight`, a factor, and `half` pairs' rotation.
struct head_form {
    const float *weight;
    float weight_offset, eps, factor;
    long size, half;
};

INLINE void move_head(float *restrict target, const float *restrict source, const float *cos_sin, struct head_form form) {
    const long half = form.half;
    if (form.weight) {
        const float factor = form.factor * inverse_rms(source, form.size, form.eps);
        for (long i = 0; i < form.size; i++) target[i] = source[i] * factor * (form.weight[i] + form.weight_offset);
    } else {
        for (long i = 0; i < form.size; i++) target[i] = source[i] * form.factor;
    }
#pragma omp simd
    for (long i = 0; i < half; i++) {
        const float first = target[i], second = target[half + i];
        target[i] = first * cos_sin[i] - second * cos_sin[half + i];
        target[half + i] = second * cos_sin[i] + first * cos_sin[half + i];
    }
}

void rotate_and_store(long num_tokens, float *rotated, void *key_cache, void *value_cache, const float *queries,
                      const float *keys, const float *values, const float *cos_sin, const int32_t *slots,
                      const float *query_weight, const float *key_weight, const float *value_weight, long query_stride,
                      long query_head_stride, long key_stride, long value_stride, long num_heads, long num_kv_heads,
                      long head_size, long half, enum storage storage, float weight_offset, float eps, float key_factor,
                      float value_factor) {
    const struct head_form query_form = {query_weight, weight_offset, eps, 1, head_size, half};
    const struct head_form key_form = {key_weight, weight_offset, eps, key_factor, head_size, half};
    const struct head_form value_form = {value_weight, weight_offset, eps, value_factor, head_size, 0};
#pragma omp parallel for if (num_tokens * num_heads * head_size > WORTH_THREADS)
    for (long token = 0; token < num_tokens; token++) {
        const float *angles = cos_sin + token * 2 * half;
        for (long head = 0; head < num_heads; head++) {
            const float *query = queries + token * query_stride + head * query_head_stride;
            move_head(rotated + (token * num_heads + head) * head_size, query, angles, query_form);
        }
        float row[head_size];
        for (long head = 0; head < num_kv_heads; head++) {
            const long place = (slots[token] * num_kv_heads + head) * head_size;
            move_head(row, keys + token * key_stride + head * head_size, angles, key_form);
            store_floats(key_cache, place, row, head_size, storage);
            move_head(row, values + token * value_stride + head * head_size, angles, value_form);
            store_floats(value_cache, place, row, head_size, storage);
        }
    }
}
