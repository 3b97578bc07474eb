// Top-k and top-p by a search for each row's cut-off, with no sort.
#include <math.h>
#include <stdint.h>

typedef int32_t bits __attribute__((may_alias));

// Logits are at most 0, and the bits of their magnitudes order them as integers.
#define DEPTH(logit_bits) ((logit_bits) & 0x7FFFFFFF)

// Sum the `weights` of the tokens whose DEPTH is at most `depth`.
static float weight_within(const bits *row, const float *weights, long size, int32_t depth) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long i = 0; i < size; i++) sum += weights[i] * (DEPTH(row[i]) <= depth);
    return sum;
}

// Bisect for the least depth, up to `high`, within which the weights add up to `target`.
static int32_t least_depth(const bits *row, const float *weights, long size, int32_t high, float target) {
    for (int32_t low = -1; high - low > 1;) {
        const int32_t middle = low + (high - low) / 2;
        if (weight_within(row, weights, size, middle) >= target) high = middle;
        else low = middle;
    }
    return high;
}

// `probabilities` is the exponential of `logits`, and `ones` is one row of ones.
void top_k_top_p(long num_rows, float *logits, const float *probabilities, const float *ones,
                   const int32_t *top_k, const float *top_p, long size) {
#pragma omp parallel for schedule(dynamic) if (num_rows > 1)
    for (long index = 0; index < num_rows; index++) {
        const bits *row = (const bits *)logits + index * size;
        const float *masses = probabilities + index * size;
        int32_t cut = 0x7F800000;  // infinity
        if (top_k[index] < size) cut = least_depth(row, ones, size, cut, top_k[index]);
        if (top_p[index] < 1)
            cut = least_depth(row, masses, size, cut, top_p[index] * weight_within(row, masses, size, cut));
        for (long i = 0; i < size; i++)
            if (DEPTH(row[i]) > cut) logits[index * size + i] = -INFINITY;
    }
}
