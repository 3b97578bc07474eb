// The gates of Qwen3.5's layers, in float32. interface.py says what each op computes.
#include <math.h>

#include "vectors.h"

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Turn the inputs of the gated delta rule's two gates into what `scan` takes.
void delta_gates(long num_tokens, float *log_decays, float *rates, const float *steps, const float *rate_logits,
                 const float *log_speeds, const float *step_biases, long stride, long num_heads) {
#pragma omp parallel for if (num_tokens > 64)
    for (long token = 0; token < num_tokens; token++)
        for (long head = 0; head < num_heads; head++) {
            const float step = steps[token * stride + head] + step_biases[head];
            const float softplus = step > 20 ? step : log1pf(expf(step));
            log_decays[token * num_heads + head] = -expf(log_speeds[head]) * softplus;
            rates[token * num_heads + head] = sigmoid(rate_logits[token * stride + head]);
        }
}

void gated_norm(long num_tokens, float *output, const float *x, const float *gates, const float *weight,
                long gate_stride, long num_heads, long size, float eps) {
#pragma omp parallel for if (num_tokens * num_heads * size > WORTH_THREADS)
    for (long row = 0; row < num_tokens * num_heads; row++) {
        const float *source = x + row * size;
        const float *own_gates = gates + row / num_heads * gate_stride + row % num_heads * size;
        float *target = output + row * size;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (long i = 0; i < size; i++) squares += source[i] * source[i];
        const float scale = 1 / sqrtf(squares / size + eps);
#pragma omp simd
        for (long i = 0; i < size; i++) target[i] = source[i] * scale * weight[i] * times_sigmoid(own_gates[i], 1, 0);
    }
}

void sigmoid_gate(long num_tokens, float *output, const float *x, const float *gates, const float *addend,
                  long gate_stride, long size, int has_one_gate) {
#pragma omp parallel for if (num_tokens * size > WORTH_THREADS)
    for (long token = 0; token < num_tokens; token++) {
        const float *source = x + token * size;
        const float *own_gates = gates + token * gate_stride;
        float *target = output + token * size;
        if (has_one_gate) {
            const float share = sigmoid(own_gates[0]);
            for (long i = 0; i < size; i++) target[i] = source[i] * share;
        } else {
#pragma omp simd
            for (long i = 0; i < size; i++) target[i] = source[i] * sigmoid(own_gates[i]);
        }
        for (long i = 0; addend && i < size; i++) target[i] += addend[token * size + i];
    }
}
