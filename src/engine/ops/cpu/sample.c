// Chooses each row's token as sampling.py does. Top-k and top-p search for a cut-off, and need no sort.
#include <math.h>
#include <stdlib.h>

#include "vectors.h"

#define GROUP_SIZE 256      // as in sampling.py
#define LEAST_LOGIT -87.0f  // no noise lifts a token that lies further below the likeliest

typedef int32_t bits __attribute__((may_alias));

// A row of SAMPLING_OPTIONS.
struct options {
    uint64_t seed, step;
    float temperature, min_p, top_p;
    int32_t top_k;
};

// Shaped logits are at most 0, and the bits of their magnitudes order them as integers.
#define DEPTH(logit_bits) ((logit_bits) & 0x7FFFFFFF)
#define INFINITE_DEPTH 0x7F800000

INLINE long group_end(long first, long size) { return first + GROUP_SIZE < size ? first + GROUP_SIZE : size; }

// Return the first of the largest `logits`. It finds that one's group first, which is a loop of whole vectors.
static long likeliest(const float *logits, long size) {
    long best = 0;
    float largest = -INFINITY;
    for (long first = 0; first < size; first += GROUP_SIZE) {
        float own = -INFINITY;
#pragma omp simd reduction(max : own)
        for (long i = first; i < group_end(first, size); i++) own = logits[i] > own ? logits[i] : own;
        if (own > largest) {
            largest = own;
            best = first;
        }
    }
    for (long i = best; i < size; i++)
        if (logits[i] == largest) return i;
    return 0;  // all are NaN
}

// Sum the `masses` of the tokens whose DEPTH is at most `depth`. Without `masses`, count those tokens.
static float weight_within(const bits *row, const float *masses, long size, int32_t depth) {
    if (!masses) {
        int32_t count = 0;
        for (long i = 0; i < size; i++) count += DEPTH(row[i]) <= depth;
        return count;
    }
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(4 * LANES)
    for (long i = 0; i < size; i++) sum += masses[i] * (DEPTH(row[i]) <= depth);
    return sum;
}

// Bisect for the least depth, up to `high`, within which the weights add up to `target`.
static int32_t least_depth(const bits *row, const float *masses, long size, int32_t high, float target) {
    for (int32_t low = -1; high - low > 1;) {
        const int32_t middle = low + (high - low) / 2;
        if (weight_within(row, masses, size, middle) >= target) high = middle;
        else low = middle;
    }
    return high;
}

// Write what `process_logits` makes of one row to `shaped`, and the exponentials of that to `masses`.
void shape_logits(float *restrict shaped, float *restrict masses, const float *logits, const struct options *options, long size) {
    const float largest = logits[likeliest(logits, size)];
    const float temperature = options->temperature;
    const float floor = logf(options->min_p);
    for (long i = 0; i < size; i++) {
        const float scaled = (logits[i] - largest) / temperature;
        shaped[i] = scaled < floor ? -INFINITY : scaled;
        masses[i] = shaped[i] > LEAST_LOGIT ? exponential(shaped[i]) : 0;
    }
    const bits *row = (const bits *)shaped;
    int32_t cut = INFINITE_DEPTH;
    if (options->top_k < size) cut = least_depth(row, NULL, size, cut, options->top_k);
    if (options->top_p < 1) cut = least_depth(row, masses, size, cut, options->top_p * weight_within(row, masses, size, cut));
    if (cut == INFINITE_DEPTH) return;
    for (long i = 0; i < size; i++) {
        const int is_cut = DEPTH(row[i]) > cut;
        shaped[i] = is_cut ? -INFINITY : shaped[i];
        masses[i] = is_cut ? 0 : masses[i];
    }
}

// Return output number `counter` of SplitMix64 seeded with `x`.
INLINE uint64_t mix(uint64_t x, uint64_t counter) {
    x += (counter + 1) * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

static float gumbel(uint64_t state, uint64_t counter) {
    const double uniform = ((mix(state, counter) >> 12) + 0.5) * 0x1p-52;
    return -log(-log(uniform));
}

// Draw a group of tokens by its total mass, and then a token within it.
static long draw(const float *shaped, const float *masses, long size, uint64_t state) {
    long chosen_first = 0;
    float best = -INFINITY;
    for (long first = 0; first < size; first += GROUP_SIZE) {
        float mass = 0;
#pragma omp simd reduction(+ : mass)
        for (long i = first; i < group_end(first, size); i++) mass += masses[i];
        if (mass == 0) continue;
        const float score = logf(mass) + gumbel(state, GROUP_SIZE + first / GROUP_SIZE);
        if (score > best) {
            best = score;
            chosen_first = first;
        }
    }
    long chosen = chosen_first;
    best = -INFINITY;
    for (long i = chosen_first; i < group_end(chosen_first, size); i++) {
        if (masses[i] == 0) continue;
        const float score = shaped[i] + gumbel(state, i - chosen_first);
        if (score > best) {
            best = score;
            chosen = i;
        }
    }
    return chosen;
}

void sample(long num_rows, int64_t *token_ids, const float *logits, const struct options *options, long size) {
#pragma omp parallel for schedule(dynamic) if (num_rows > 1)
    for (long row = 0; row < num_rows; row++) {
        const float *own_logits = logits + row * size;
        const struct options *own = options + row;
        if (own->temperature == 0) {
            token_ids[row] = likeliest(own_logits, size);
            continue;
        }
        float *shaped = malloc(2 * size * sizeof(float));
        float *masses = shaped + size;
        shape_logits(shaped, masses, own_logits, own, size);
        token_ids[row] = draw(shaped, masses, size, mix(own->seed, own->step));
        free(shaped);
    }
}
