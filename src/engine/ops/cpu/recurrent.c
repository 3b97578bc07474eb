// Recurrent layers in float32, a token at a time: on a CPU, that is less arithmetic than the chunked form.
// interface.py says what each one computes.
#include <math.h>
#include <string.h>

#include "vectors.h"

#define CHANNELS 512                  // that one thread convolves at a time
#define STRIP (LANES == 16 ? 4 : 2)   // vectors across a state that advance together; three sums for each fill the registers
#define ROWS_AHEAD 4                  // Tokens' rows lie too far apart for the processor to prefetch them.
#define STATE_ARGUMENTS                                                                                       \
    const int32_t *first_rows, const int32_t *lengths, const int32_t *sources, const int32_t *targets,        \
        const int32_t *rows_left, const int32_t *block_ids, long block_stride, float *blocks
#define STATE(name) (blocks + block_ids[(name) - 1] * block_stride)

INLINE long least(long a, long b) { return a < b ? a : b; }

INLINE void fetch(const float *values, long count) {
    for (long at = 0; at < count; at += 16) __builtin_prefetch(values + at, 0, 2);
}

void convolve(long num_seqs, float *output, const float *x, const float *weight, const float *bias, STATE_ARGUMENTS,
              long x_stride, long size, long num_taps, int silu) {
#pragma omp parallel for collapse(2) schedule(guided)
    for (long seq = 0; seq < num_seqs; seq++) {
        for (long first = 0; first < size; first += CHANNELS) {
            if (!lengths[seq]) continue;
            const long count = least(size - first, CHANNELS), start = first_rows[seq];
            float history[num_taps][CHANNELS], taps[num_taps][CHANNELS];
            const float *window[num_taps];  // the latest inputs, of which the first is spent
            for (long tap = 0; tap < num_taps; tap++) {
                for (long i = 0; i < count; i++) taps[tap][i] = weight[(first + i) * num_taps + tap];
                if (tap && sources[start]) memcpy(history[tap], STATE(sources[start]) + (tap - 1) * size + first, 4 * count);
                else memset(history[tap], 0, 4 * count);
                window[tap] = history[tap];
            }
            for (long row = start; row < start + lengths[seq]; row++) {
                for (long tap = 1; tap < num_taps; tap++) window[tap - 1] = window[tap];
                window[num_taps - 1] = x + row * x_stride + first;
                float *restrict sums = output + row * size + first;
                if (row + ROWS_AHEAD < start + lengths[seq]) {
                    fetch(window[num_taps - 1] + ROWS_AHEAD * x_stride, count);
                    fetch(sums + ROWS_AHEAD * size, count);
                }
                if (bias) memcpy(sums, bias + first, 4 * count);
                else memset(sums, 0, 4 * count);
                for (long tap = 0; tap < num_taps; tap++)
                    for (long i = 0; i < count; i++) sums[i] += taps[tap][i] * window[tap][i];
                if (silu) activate_values(sums, count, SIGMOID, 1, 0);
                for (long tap = 1; tap < num_taps && targets[row] && !rows_left[row]; tap++)
                    memcpy(STATE(targets[row]) + (tap - 1) * size + first, window[tap], 4 * count);
            }
        }
    }
}

static float inverse_length(const float *vector, long size) {
    float squares = 1e-6f;
#pragma omp simd reduction(+ : squares)
    for (long i = 0; i < size; i++) squares += vector[i] * vector[i];
    return 1 / sqrtf(squares);
}

// Some columns of one row: of a state, of a value or of a result. Those past a head's last are zero.
struct __attribute__((aligned(64))) strip {
    floats part[STRIP];
};

#define FOR_EACH_PART _Pragma("GCC unroll 4") for (int at = 0; at < STRIP; at++)

INLINE struct strip load_strip(const float *source, long count) {
    struct strip strip = {0};
    if (count == STRIP * LANES) FOR_EACH_PART strip.part[at] = ((const floats *)source)[at];
    else memcpy(&strip, source, 4 * count);
    return strip;
}

INLINE void store_strip(float *target, const struct strip *strip, long count) {
    if (count == STRIP * LANES) FOR_EACH_PART((floats *)target)[at] = strip->part[at];
    else memcpy(target, strip, 4 * count);
}

struct token {
    const float *query, *key, *next_key;
    struct strip value;
    float decay, rate;
};

// Advance the state `held` over one token, and return its result. `recalled` is the product of the token's key and the
// state. It becomes that of the next key, so that the state is passed only once for each token. `scan` computes it for
// a chunk's first token, and must round alike, or a result would depend on where the chunks end.
INLINE struct strip advance(struct strip *restrict held, struct strip *recalled, struct token token, long key_size, int is_delta) {
    const float key_scale = is_delta ? inverse_length(token.key, key_size) : 1;
    const float query_scale = is_delta ? inverse_length(token.query, key_size) / sqrtf(key_size) : 1;
    floats update[STRIP], result[STRIP] = {0}, next[STRIP] = {0};
    FOR_EACH_PART {
        floats change = token.value.part[at];
        if (is_delta) change -= token.decay * key_scale * recalled->part[at];
        update[at] = token.rate * key_scale * change;
    }
    for (long i = 0; i < key_size; i++) FOR_EACH_PART {
        const floats cells = multiply_add(splat(token.key[i]), update[at], token.decay * held[i].part[at]);
        held[i].part[at] = cells;
        result[at] = multiply_add(splat(token.query[i]), cells, result[at]);
        next[at] = multiply_add(splat(token.next_key[i]), cells, next[at]);
    }
    struct strip scaled;
    FOR_EACH_PART {
        recalled->part[at] = next[at];
        scaled.part[at] = query_scale * result[at];
    }
    return scaled;
}

// The columns of a head's state [key_size, value_size] do not depend on each other. So a strip of them passes all of
// a sequence's tokens before the next one does, and stays in the L1 cache.
void scan(long num_seqs, float *output, const float *queries, const float *keys, const float *values,
          const float *log_decays, const float *rates, STATE_ARGUMENTS, long query_stride, long key_stride,
          long value_stride, long num_key_heads, long num_heads, long key_size, long value_size, int is_delta) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (long seq = 0; seq < num_seqs; seq++) {
        for (long head = 0; head < num_heads; head++) {
            if (!lengths[seq]) continue;
            const long start = first_rows[seq], end = start + lengths[seq];
            const long key_start = head / (num_heads / num_key_heads) * key_size;
            const float *own_queries = queries + key_start, *own_keys = keys + key_start;
            // Memory gives the whole state faster than it gives the strips in turn.
            if (sources[start]) fetch(STATE(sources[start]) + head * key_size * value_size, key_size * value_size);
            for (long column = 0; column < value_size; column += STRIP * LANES) {
                const long count = least(value_size - column, STRIP * LANES);
                const long first_cell = head * key_size * value_size + column;
                const float *own_values = values + head * value_size + column;
                const float *source = sources[start] ? STATE(sources[start]) + first_cell : NULL;
                struct strip held[key_size], recalled = {0};
                for (long i = 0; i < key_size; i++) {
                    held[i] = source ? load_strip(source + i * value_size, count) : (struct strip){0};
                    const floats key = splat(own_keys[start * key_stride + i]);
                    FOR_EACH_PART recalled.part[at] = multiply_add(key, held[i].part[at], recalled.part[at]);
                }
                for (long row = start; row < end; row++) {
                    const long own = row * num_heads + head, ahead = least(row + ROWS_AHEAD, end - 1);
                    fetch(own_queries + ahead * query_stride, key_size);
                    fetch(own_keys + ahead * key_stride, key_size);
                    fetch(own_values + ahead * value_stride, count);
                    const struct token token = {
                        .query = own_queries + row * query_stride,
                        .key = own_keys + row * key_stride,
                        .next_key = own_keys + least(row + 1, end - 1) * key_stride,
                        .value = load_strip(own_values + row * value_stride, count),
                        .decay = expf(log_decays[own]),
                        .rate = rates[own],
                    };
                    const struct strip result = advance(held, &recalled, token, key_size, is_delta);
                    store_strip(output + own * value_size + column, &result, count);
                    if (!targets[row] || rows_left[row]) continue;
                    float *target = STATE(targets[row]) + first_cell;
                    for (long i = 0; i < key_size; i++) store_strip(target + i * value_size, held + i, count);
                }
            }
        }
    }
}
