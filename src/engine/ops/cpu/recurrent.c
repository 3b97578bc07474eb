// Recurrent layers in float32, a token at a time: on a CPU, that is less arithmetic than the chunked form.
// interface.py says what each one computes.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vectors.h"

#define CHANNELS 256  // that one thread convolves at a time
#define STATE_ARGUMENTS                                                                                       \
    const int32_t *first_rows, const int32_t *lengths, const int32_t *sources, const int32_t *targets,        \
        const int32_t *rows_left, const int32_t *block_ids, long block_stride, float *blocks
#define STATE(name) (blocks + block_ids[(name) - 1] * block_stride)

void convolve(long num_seqs, float *output, const float *x, const float *weight, const float *bias, STATE_ARGUMENTS,
              long x_stride, long size, long num_taps, int silu) {
#pragma omp parallel for collapse(2) schedule(guided)
    for (long seq = 0; seq < num_seqs; seq++) {
        for (long first = 0; first < size; first += CHANNELS) {
            if (!lengths[seq]) continue;
            const long count = size - first < CHANNELS ? size - first : CHANNELS, start = first_rows[seq];
            float window[num_taps][CHANNELS], taps[num_taps][CHANNELS];  // the window's first row is spent
            for (long tap = 0; tap < num_taps; tap++)
                for (long i = 0; i < count; i++) {
                    taps[tap][i] = weight[(first + i) * num_taps + tap];
                    window[tap][i] = tap && sources[start] ? STATE(sources[start])[(tap - 1) * size + first + i] : 0;
                }
            for (long row = start; row < start + lengths[seq]; row++) {
                memmove(window[0], window[1], (num_taps - 1) * sizeof window[0]);
                memcpy(window[num_taps - 1], x + row * x_stride + first, 4 * count);
                float *sums = output + row * size + first;
                for (long i = 0; i < count; i++) sums[i] = bias ? bias[first + i] : 0;
                for (long tap = 0; tap < num_taps; tap++)
                    for (long i = 0; i < count; i++) sums[i] += taps[tap][i] * window[tap][i];
                for (long i = 0; silu && i < count; i++) sums[i] = times_sigmoid(sums[i], 1, 0);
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

// Advance one head's state [key_size, value_size] over one token.
static void advance(float *restrict output, float *restrict held, const float *query, const float *key,
                    const float *value, float decay, float rate, long key_size, long value_size, int is_delta) {
    const float key_scale = is_delta ? inverse_length(key, key_size) : 1;
    const float query_scale = is_delta ? inverse_length(query, key_size) / sqrtf(key_size) : 1;
    float update[value_size];
    for (long j = 0; j < value_size; j++) update[j] = output[j] = 0;
    for (long i = 0; is_delta && i < key_size; i++)
        for (long j = 0; j < value_size; j++) update[j] += key[i] * held[i * value_size + j];
    for (long j = 0; j < value_size; j++) update[j] = rate * key_scale * (value[j] - decay * key_scale * update[j]);
    for (long i = 0; i < key_size; i++, held += value_size) {
        const float own_key = key[i], own_query = query[i] * query_scale;
        for (long j = 0; j < value_size; j++) output[j] += own_query * (held[j] = decay * held[j] + own_key * update[j]);
    }
}

void scan(long num_seqs, float *output, const float *queries, const float *keys, const float *values,
          const float *log_decays, const float *rates, STATE_ARGUMENTS, long query_stride, long key_stride,
          long value_stride, long num_key_heads, long num_heads, long key_size, long value_size, int is_delta) {
    const long size = key_size * value_size;
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (long seq = 0; seq < num_seqs; seq++) {
        for (long head = 0; head < num_heads; head++) {
            const long start = first_rows[seq], key_start = head / (num_heads / num_key_heads) * key_size;
            float *held = lengths[seq] && sources[start] ? STATE(sources[start]) + head * size : 0, *unsaved = 0;
            for (long row = start; row < start + lengths[seq]; row++) {
                if (!targets[row] && !unsaved) unsaved = malloc(4 * size);
                float *target = targets[row] ? STATE(targets[row]) + head * size : unsaved;
                if (target != held) held = held ? memcpy(target, held, 4 * size) : memset(target, 0, 4 * size);
                const long own = row * num_heads + head;
                advance(output + own * value_size, held, queries + row * query_stride + key_start,
                        keys + row * key_stride + key_start, values + row * value_stride + head * value_size,
                        expf(log_decays[own]), rates[own], key_size, value_size, is_delta);
            }
            free(unsaved);
        }
    }
}
