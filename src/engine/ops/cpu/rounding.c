// Rounds to integers: a product's inputs at each step, and weights at load. quantization/rounding.py defines the latter.
#include "codes.h"

// These are as in rounding.py.
#define SMALLEST_RANGE 1e-20f
#define NESTED_GROUP 32
#define FINE_STEPS 8
#define LARGEST_NESTED_SCALE 16
#define NESTED_PEAK 119
#define LEAST_IMPORTANCE 200

INLINE ints larger_ints(ints a, ints b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = a[lane] > b[lane] ? a[lane] : b[lane];
    return a;
}

// Round to the nearest integers, and to even on a tie. The numbers are small.
INLINE floats nearest(floats x) { return (floats)in_register((words)x) + 0x1.8p23f - 0x1.8p23f; }

INLINE void store_bytes(int8_t *bytes, ints values) {
#if defined(__AVX2__) && LANES == 8
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((void *)bytes, _mm_packs_epi16(shorts, shorts));
#else
    typedef int8_t narrow __attribute__((vector_size(LANES), aligned(1), may_alias));
    *(narrow *)bytes = __builtin_convertvector(values, narrow);
#endif
}

// Return the largest magnitude in all lanes. They are compared as bits, by which a NaN wins, and so reaches the result.
INLINE floats peak_of(const float *values, long count) {
    ints largest = {0};
    UNROLLED for (long i = 0; i < count; i += LANES) largest = larger_ints(largest, *(const ints *)(values + i) & INT32_MAX);
    UNROLLED for (int distance = LANES / 2; distance > 0; distance /= 2)
        largest = larger_ints(largest, __builtin_shuffle(largest, LANE_NUMBERS ^ distance));
    return (floats)largest;
}

INLINE void round_blocks(const struct matrix *matrix, float *restrict rounded, const float *restrict inputs, long first,
                         long count, int size) {
    struct block *block = (struct block *)(rounded + matrix->in_size / 4) + first / size;
    int8_t *bytes = (int8_t *)rounded + first;
    const int is_rotated = matrix->is_rotated;
    const int usual_zero = matrix->usual_zero;
    for (long start = 0; start < count; start += size) {
        float values[size];
        if (is_rotated) rotate(values, inputs + start, size);
        else memcpy(values, inputs + start, sizeof values);
        const float peak = peak_of(values, size)[0] + 1e-30f;
        const float factor = 127 / peak;
        ints sums = {0};
        UNROLLED for (int i = 0; i < size; i += LANES) {
            // A sum with this number has no fraction, so the integer is in its low bits.
            const floats rounder = splat(0x1.8p23f);
            const ints codes = (ints)multiply_add(*(const floats *)(values + i), splat(factor), rounder) - (ints)rounder;
            store_bytes(bytes + start + i, codes);
            sums += codes;
        }
        UNROLLED for (int distance = LANES / 2; distance > 0; distance /= 2) sums += __builtin_shuffle(sums, LANE_NUMBERS ^ distance);
        const float scale = peak * (1 / 127.0f);
        *block++ = (struct block){scale, scale * -(float)sums[0], usual_zero * -(uint32_t)sums[0]};
    }
}

void round_to_bytes(const struct matrix *matrix, float *rounded, const float *inputs, long start, long count) {
    switch (block_size(matrix)) {
        case 16: return round_blocks(matrix, rounded, inputs, start, count, 16);
        case 32: return round_blocks(matrix, rounded, inputs, start, count, 32);
        case 64: return round_blocks(matrix, rounded, inputs, start, count, 64);
        default: return round_blocks(matrix, rounded, inputs, start, count, 128);
    }
}

// Read `count` weights from the element `at` on.
INLINE void read_weights(float *values, const void *weights, long at, long count, enum storage storage) {
    for (long i = 0; i < count; i += LANES) *(floats *)(values + i) = load_numbers(weights, at + i, storage);
}

INLINE float symmetric_scale(const float *values, long count, float largest_code) {
    const float peak = peak_of(values, count)[0];
    return (peak < SMALLEST_RANGE ? SMALLEST_RANGE : peak) / largest_code;
}

// Rotate each row of `weights`, and round it to int8 with a scale of its own. The `stride` is in elements.
void round_to_int8(long height, int8_t *codes, float *scales, const void *weights, long width, long stride, enum storage storage) {
#pragma omp parallel for if (height * width > WORTH_THREADS)
    for (long row = 0; row < height; row++) {
        float values[width];
        read_weights(values, weights, row * stride, width, storage);
        rotate(values, values, width);
        const float scale = symmetric_scale(values, width, 127);
        for (long i = 0; i < width; i += LANES)
            store_bytes(codes + row * width + i, __builtin_convertvector(nearest(*(floats *)(values + i) / scale), ints));
        scales[row] = scale;
    }
}

// LANES groups in int4, one in each lane. The sums are over a group, of its values in fine steps. They are exact.
struct nested {
    words codes[NESTED_GROUP / 8];
    floats scale, zero;
    ints error;       // the errors' squares, each times its value's importance
    floats squares;   // of the rounded values, as int8
    floats products;  // of those and the true values
};

INLINE floats clamped(floats x, floats low, floats high) { return smaller(larger(x, low), high); }
INLINE floats whole_part(floats x) { return __builtin_convertvector(__builtin_convertvector(x, ints), floats); }

// Round with this `scale`. `columns` has a vector for each place in a group.
INLINE struct nested round_groups(const floats columns[NESTED_GROUP], floats middle, floats scale) {
    static const int nibble_shifts[8] = {0, 16, 4, 20, 8, 24, 12, 28};  // as in quantized_weight.py
    struct nested groups = {.scale = clamped(scale, splat(1), splat(LARGEST_NESTED_SCALE))};
    const floats step = FINE_STEPS * groups.scale;
    const floats most_below = smaller(whole_part(128 / groups.scale), splat(15));
    const floats most_above = smaller(whole_part(127 / groups.scale), splat(15));
    groups.zero = clamped(nearest(7.5f - middle / step), 15 - most_above, most_below);
    for (int at = 0; at < NESTED_GROUP; at += 8)
        UNROLLED for (int i = 0; i < 8; i++) {
            const floats value = columns[at + i];
            const floats steps = clamped(nearest(value / step), -groups.zero, 15 - groups.zero);
            const floats rounded = steps * groups.scale;
            const floats error = value - FINE_STEPS * rounded;
            const floats importance = LEAST_IMPORTANCE + larger(value, -value);
            groups.codes[at / 8] |= (words)__builtin_convertvector(steps + groups.zero, ints) << nibble_shifts[i];
            groups.error += __builtin_convertvector(error * error, ints) * __builtin_convertvector(importance, ints);
            groups.squares += rounded * rounded;
            groups.products += rounded * value;
        }
    return groups;
}

// Where one row's results go. The last two have a sum of `struct nested` for each group.
struct nested_row {
    word *codes;
    int8_t *scales, *zeros;
    float *squares, *products;
};

// Round `count` groups from the `first` on, up to LANES. Each gets the better of the two scales nearest to its range.
static void round_nested(struct nested_row row, const float *values, long first, long count) {
    floats columns[NESTED_GROUP];
    for (int at = 0; at < NESTED_GROUP; at += LANES) transpose(columns + at, LANES, values + first * NESTED_GROUP + at, NESTED_GROUP);
    floats low = {0};
    floats high = {0};
    for (int i = 0; i < NESTED_GROUP; i++) {
        low = smaller(low, columns[i]);
        high = larger(high, columns[i]);
    }
    const floats whole_steps = whole_part((high - low) / (15 * FINE_STEPS));
    struct nested tries[2];
    for (int extra = 0; extra < 2; extra++) tries[extra] = round_groups(columns, (high + low) / 2, whole_steps + (float)extra);
    for (long lane = 0; lane < count; lane++) {
        const struct nested *best = tries + (tries[1].error[lane] < tries[0].error[lane]);
        const long group = first + lane;
        for (int at = 0; at < NESTED_GROUP / 8; at++) row.codes[group * NESTED_GROUP / 8 + at] = best->codes[at][lane];
        row.scales[group] = best->scale[lane];
        row.zeros[group] = best->zero[lane];
        row.squares[group] = best->squares[lane];
        row.products[group] = best->products[lane];
    }
}

// Round each row of `weights` to int4 that is nested in int8.
void round_to_nested(long height, word *codes, int8_t *scales, int8_t *zeros, bits16 *super_scales, const void *weights,
                     long width, long stride, long super_size, enum storage storage) {
    const long num_groups = width / NESTED_GROUP;
    const long num_supers = width / super_size;
    const long groups_in_super = super_size / NESTED_GROUP;
#pragma omp parallel for if (height * width > WORTH_THREADS)
    for (long index = 0; index < height; index++) {
        float values[width + LANES * NESTED_GROUP], fine_steps[num_supers], squares[num_groups], products[num_groups];
        const struct nested_row row = {codes + index * width / 8, scales + index * num_groups, zeros + index * num_groups, squares, products};
        memset(values + width, 0, 4 * LANES * NESTED_GROUP);
        read_weights(values, weights, index * stride, width, storage);
        for (long super = 0; super < num_supers; super++) {
            float *own = values + super * super_size;
            fine_steps[super] = symmetric_scale(own, super_size, NESTED_PEAK) / FINE_STEPS;
            for (long i = 0; i < super_size; i += LANES) *(floats *)(own + i) = nearest(*(floats *)(own + i) / fine_steps[super]);
        }
        for (long first = 0; first < num_groups; first += LANES)
            round_nested(row, values, first, num_groups - first < LANES ? num_groups - first : LANES);
        for (long super = 0; super < num_supers; super++) {
            float square = 0, product = 0;
            for (long group = super * groups_in_super; group < (super + 1) * groups_in_super; group++) {
                square += squares[group];
                product += products[group];
            }
            super_scales[index * num_supers + super] = to_bfloat16(product / (square < 1 ? 1 : square) * fine_steps[super]);
        }
    }
}
