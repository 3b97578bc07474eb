// One row's softmax, a tile of keys at a time. Exponents have the base 2.
#include <math.h>

#include "paged.h"

#define TILE_VECTORS (TILE_KEYS / LANES)
#define LOG2_E 1.44269504f
#define NO_TOP -1e30f           // of a row that has seen no key
#define HEADROOM 8.0f           // by which an exponent may exceed the top, so that the sums are seldom rescaled
#define LEAST_EXPONENT -100.0f  // below it a weight is 0, which keeps clear of subnormal numbers

struct softmax {
    floats totals;  // of the weights so far, in parts
    float top;      // a weight is 2 to the power of its exponent less this
} __attribute__((aligned(4 * LANES)));

INLINE int any_exceeds(floats x, float limit) {
#if defined(__AVX512F__)
    return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ);
#elif defined(__AVX__)
    return _mm256_movemask_ps((floats)(x > limit));
#else
    int exceeds = 0;
    for (int lane = 0; lane < LANES; lane++) exceeds |= x[lane] > limit;
    return exceeds;
#endif
}

INLINE float largest_lane(floats x) {
#pragma GCC unroll 4
    for (int distance = LANES / 2; distance > 0; distance /= 2) x = larger(x, __builtin_shuffle(x, LANE_NUMBERS ^ distance));
    return x[0];
}

// Return 1 + terms[0] x + terms[1] x^2 + ..., up to this `degree`.
INLINE floats polynomial(floats x, const float *terms, int degree) {
    floats sum = splat(terms[degree - 1]);
#pragma GCC unroll 4
    for (int term = degree - 2; term >= 0; term--) sum = multiply_add(sum, x, splat(terms[term]));
    return multiply_add(sum, x, splat(1));
}

// Return 2^x, within 1e-7, or within 1e-4 if it is `for_bfloat16`. For 0 it is exactly 1, and for -inf exactly 0.
INLINE floats power_of_two(floats x, int for_bfloat16) {
#ifdef __AVX512DQ__
    static const float rough[] = {0.69511692f, 0.227644402f, 0.0770675854f};
    static const float fine[] = {0.693151312f, 0.240164444f, 0.055799935f, 0.00901699971f, 0.00186714452f};
    const floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const floats power = for_bfloat16 ? polynomial(fraction, rough, 3) : polynomial(fraction, fine, 5);
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(LEAST_EXPONENT), _CMP_NLT_UQ), power, x);
#else
    static const float centred[] = {0.693146978f, 0.24022242f, 0.0555073377f, 0.00967151754f, 0.00132647352f};
    const floats shifted = x + 0x1.8p23f;  // which has the nearest integer in its low bits
    const floats fraction = x - (shifted - 0x1.8p23f);
    const words power = (words)polynomial(fraction, centred, 5) + ((words)shifted << 23);
    return (floats)(power & ~(words)(x < LEAST_EXPONENT));
#endif
}

INLINE floats hyperbolic_tangent(floats x) {
    const words sign = (words)x & 0x80000000;
    const floats size = (floats)((words)x ^ sign);
    const floats power = power_of_two(multiply_add(size, splat(-2 * LOG2_E), splat(0)), 0);
    return (floats)((words)((1 - power) / (1 + power)) | sign);
}

// Return a row's relative biases for the LANES keys from `first` on.
INLINE floats biases_from(const struct row *row, long first, long reach) {
    const long distance = first - row->position;
    const long last_distance = distance + LANES - 1;
    if (distance >= reach) return splat(row->biases[reach]);
    if (last_distance <= -reach) return splat(row->biases[-reach]);
    if (-reach <= distance && last_distance <= reach) return *(const floats *)(row->biases + distance);
    floats biases;
    for (int lane = 0; lane < LANES; lane++) biases[lane] = row->biases[least(greatest(distance + lane, -reach), reach)];
    return biases;
}

// Scale the `products` of the tile at `first`, and apply the relative bias and the soft cap.
static void adjust_scores(floats *products, const struct row *row, long first, const struct scoring *scoring) {
    for (int vector = 0; vector < TILE_VECTORS; vector++) {
        const floats biases = row->biases ? biases_from(row, first + vector * LANES, scoring->bias_reach) : splat(0);
        floats scores = multiply_add(products[vector], splat(scoring->scale), biases);
        if (scoring->soft_cap) scores = hyperbolic_tangent(scores * (1 / scoring->soft_cap)) * scoring->soft_cap;
        products[vector] = scores;
    }
}

// Set the `scores` outside `seen` to -inf, whatever they were.
INLINE void hide_unseen(floats *scores, struct range seen) {
    const uint32_t count = greatest(seen.end - seen.start, 0);
    for (int vector = 0; vector < TILE_VECTORS; vector++) {
        const words places = LANE_NUMBERS + (uint32_t)(vector * LANES - seen.start);  // earlier ones wrap around
        scores[vector] = chosen((words)(places < count), scores[vector], splat(-INFINITY));
    }
}

INLINE struct softmax start_softmax(const float *sink) {
    if (!sink) return (struct softmax){.top = NO_TOP};
    const float exponent = *sink * LOG2_E;
    return (struct softmax){.totals = {1}, .top = exponent < NO_TOP ? NO_TOP : exponent};
}

// Make `top` the new top, and rescale all that was summed under the old one.
INLINE void raise_top(struct softmax *softmax, float top, floats *sums, long num_vectors) {
    const floats decay = softmax->top == NO_TOP ? splat(0) : power_of_two(splat(softmax->top - top), 0);
    softmax->top = top;
    softmax->totals = multiply_add(softmax->totals, decay, splat(0));
    for (long vector = 0; vector < num_vectors; vector++) sums[vector] *= decay;
}

// Turn a tile's `scores` into weights, in place. A score times `scale` is its exponent. `sums` are the row's weighted
// values so far. If all the scores are -inf, the weights are 0 and nothing else changes.
INLINE void weigh(struct softmax *softmax, floats *scores, float scale, floats *sums, long num_vectors, int in_pairs) {
    floats largest = scores[0];
#pragma GCC unroll 16
    for (int vector = 1; vector < TILE_VECTORS; vector++) largest = larger(largest, scores[vector]);
    largest = multiply_add(largest, splat(scale), splat(0));
    if (__builtin_expect(any_exceeds(largest, softmax->top + HEADROOM), 0))
        raise_top(softmax, largest_lane(largest), sums, num_vectors);
    const floats offset = splat(-softmax->top);
    floats totals = softmax->totals;
#pragma GCC unroll 8
    for (int vector = 0; vector < TILE_VECTORS; vector += 2) {
        const floats first = power_of_two(multiply_add(scores[vector], splat(scale), offset), in_pairs);
        const floats second = power_of_two(multiply_add(scores[vector + 1], splat(scale), offset), in_pairs);
#if MULTIPLIES_BFLOAT16
        if (in_pairs) {
            const words pairs = (words)_mm512_cvtne2ps_pbh(second, first);
            const uint32_t two_ones = 0x3F803F80;
            scores[vector / 2] = (floats)pairs;
            totals = add_pairs(totals, pairs, two_ones);
            continue;
        }
#endif
        scores[vector] = first;
        scores[vector + 1] = second;
        totals += first + second;
    }
    softmax->totals = totals;
}
