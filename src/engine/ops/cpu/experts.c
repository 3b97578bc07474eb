// A mixture of experts in float32: the router's choice, and the chosen experts. interface.py has the details.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "matrix.h"

static long largest(const float *values, long count) {
    long best = 0;
    for (long i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
    return best;
}

// Set the merits of all but the best groups to -inf. A group counts by its two best experts.
static void keep_top_groups(float *merits, long group_size, long num_groups, long top_groups) {
    float totals[num_groups];
    char is_kept[num_groups];
    for (long group = 0; group < num_groups; group++) {
        float first = -INFINITY, second = -INFINITY;
        for (long i = group * group_size; i < (group + 1) * group_size; i++)
            second = fmaxf(second, fminf(first, merits[i])), first = fmaxf(first, merits[i]);
        totals[group] = first + second, is_kept[group] = 0;
    }
    for (long n = 0; n < top_groups; n++) {
        const long best = largest(totals, num_groups);
        totals[best] = -INFINITY, is_kept[best] = 1;
    }
    for (long i = 0; i < num_groups * group_size; i++) merits[i] = is_kept[i / group_size] ? merits[i] : -INFINITY;
}

void route(long num_tokens, int32_t *ids, float *chosen, const float *logits, const float *bias,
           const float *expert_scales, long num_experts, long top_k, int renormalises, int is_sigmoid,
           long num_groups, long top_groups, float scale, long width, int has_shared) {
#pragma omp parallel for if (num_tokens > 32)
    for (long token = 0; token < num_tokens; token++) {
        const float *own = logits + token * width, peak = own[largest(own, num_experts)];
        float scores[num_experts], merits[num_experts], sum = 0, total = 1e-20f;
        for (long i = 0; i < num_experts; i++)
            sum += scores[i] = is_sigmoid ? 1 / (1 + exponential(-own[i])) : exponential(own[i] - peak);
        for (long i = 0; i < num_experts; i++) merits[i] = (scores[i] /= is_sigmoid ? 1 : sum) + (bias ? bias[i] : 0);
        if (num_groups > 1) keep_top_groups(merits, num_experts / num_groups, num_groups, top_groups);
        const long first = token * (top_k + has_shared), end = first + top_k;
        for (long pair = first; pair < end; pair++) {
            const long best = ids[pair] = largest(merits, num_experts);
            merits[best] = -INFINITY, total += chosen[pair] = scores[best];
        }
        for (long pair = first; pair < end; pair++) chosen[pair] *= renormalises ? scale / total : scale;
        for (long pair = first; expert_scales && pair < end; pair++) chosen[pair] *= expert_scales[ids[pair]];
        if (has_shared) ids[end] = num_experts, chosen[end] = 1 / (1 + exponential(-own[num_experts]));
    }
}

// Rows of one expert that stay in the L2 cache while its weights pass.
struct block {
    long expert, first_row, num_rows;
};

// Multiply each block by its expert's weights. All the threads of a parallel region call this.
static void grouped_product(const struct block *blocks, long num_blocks, float *output, const float *x, long x_stride,
                            const struct matrix *matrix) {
    const long output_stride = spread_stride(matrix->out_size);
    const long count = num_panels(matrix);
#pragma omp for collapse(2) schedule(guided, 4)
    for (long index = 0; index < num_blocks; index++) {
        for (long panel = 0; panel < count; panel++) {
            const struct block block = blocks[index];
            const long own = block.expert * count + panel;
            const long next = panel + 1 < count ? own + 1 : blocks[(index + 1) % num_blocks].expert * count;
            const struct operands operands = {output + block.first_row * output_stride + panel * PANEL, x + block.first_row * x_stride,
                                              output_stride, x_stride, block.num_rows, 0, matrix->in_size};
            multiply_panel(matrix, own, next, operands);
        }
    }
}

// `rows` and `inner` are scratch for the two products' results, with the (token, expert) pairs sorted by expert.
// Their rows have a `spread_stride`.
void experts(long num_tokens, float *output, float *rows, float *inner, const float *x, const int32_t *ids,
             const float *scores, const struct matrix *up, const struct matrix *down, long top_k, long first_expert,
             long num_experts, enum form form, int gated, float limit, float up_offset, float linear, float cubic) {
    const long num_pairs = num_tokens * top_k, size = up->in_size, width = down->in_size;
    const long row_stride = spread_stride(size), inner_stride = spread_stride(up->out_size);
    const long block_rows = size > width ? rows_in_block(up, size) : rows_in_block(down, width);
    struct block blocks[num_experts + num_pairs / block_rows];
    long next_rows[num_experts], num_blocks = 0, num_rows = 0, *row_of = malloc(num_pairs * sizeof(long));
    memset(next_rows, 0, sizeof next_rows);
    for (long pair = 0; pair < num_pairs; pair++) {
        const long expert = ids[pair] - first_expert;
        if ((row_of[pair] = expert < num_experts ? expert : -1) >= 0) next_rows[expert]++;
    }
    for (long expert = 0; expert < num_experts; expert++) {
        const long end = num_rows + next_rows[expert];
        for (next_rows[expert] = num_rows; num_rows < end; num_rows += blocks[num_blocks++].num_rows)
            blocks[num_blocks] = (struct block){expert, num_rows, end - num_rows < block_rows ? end - num_rows : block_rows};
    }
    for (long pair = 0; pair < num_pairs; pair++) row_of[pair] = row_of[pair] < 0 ? -1 : next_rows[row_of[pair]]++;

#pragma omp parallel
    {
#pragma omp for
        for (long pair = 0; pair < num_pairs; pair++) {
            if (row_of[pair] < 0) continue;
            round_inputs(up, rows + row_of[pair] * row_stride, x + pair / top_k * size, 0, size);
        }
        grouped_product(blocks, num_blocks, inner, rows, row_stride, up);
#pragma omp for
        for (long row = 0; row < num_rows; row++) {
            float *own = inner + row * inner_stride;
            for (long i = 0; i < width; i++) own[i] = own[i] > limit ? limit : own[i];
            activate_values(own, width, form, linear, cubic);
            for (long i = 0; gated && i < width; i++) {
                const float value = own[width + i];
                own[i] *= (value > limit ? limit : value < -limit ? -limit : value) + up_offset;
            }
            float unrounded[width];
            if (down->rounds_rows) round_inputs(down, own, memcpy(unrounded, own, 4 * width), 0, width);
        }
        grouped_product(blocks, num_blocks, rows, inner, inner_stride, down);
#pragma omp for
        for (long token = 0; token < num_tokens; token++) {
            float *sum = memset(output + token * size, 0, 4 * size);
            for (long pair = token * top_k; pair < (token + 1) * top_k; pair++)
                for (long i = 0; row_of[pair] >= 0 && i < size; i++) sum[i] += scores[pair] * rows[row_of[pair] * row_stride + i];
        }
    }
    free(row_of);
}
