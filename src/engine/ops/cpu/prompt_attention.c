// Paged attention in float32 for sequences with many queries (prefill). A vector lane is one row: a head of
// a token. The softmax then needs no sums across lanes, and keys and values are read one element at a time.
#include <math.h>
#include <string.h>

#include "paged.h"

#define ROWS (2 * LANES)
#define WIDTH 4  // results in one pass: their 8 vectors of sums hide a multiplication's latency
#define SETS 4   // of ROWS, that share each tile read from the pool
#define ALIGNED __attribute__((aligned(64)))

typedef float column[ROWS];  // a number for each row

struct rows {
    column top, total;
    int32_t starts[ROWS], ends[ROWS];
    column *queries, *sums;  // a column for each dimension
    long start, end;         // of the keys that any row sees
};

// results[i] += the sum over n of factors[i * i_stride + n * n_stride] * terms[n]
INLINE void accumulate(column *results, const float *factors, long i_stride, long n_stride, column *terms,
                       long count, int width) {
    floats sums[WIDTH][2];
#pragma GCC unroll 4
    for (int i = 0; i < width; i++) sums[i][0] = ((floats *)results[i])[0], sums[i][1] = ((floats *)results[i])[1];
#pragma GCC unroll 2
    for (long n = 0; n < count; n++)
#pragma GCC unroll 4
        for (int i = 0; i < width; i++) {
            sums[i][0] += factors[i * i_stride + n * n_stride] * ((floats *)terms[n])[0];
            sums[i][1] += factors[i * i_stride + n * n_stride] * ((floats *)terms[n])[1];
        }
#pragma GCC unroll 4
    for (int i = 0; i < width; i++) ((floats *)results[i])[0] = sums[i][0], ((floats *)results[i])[1] = sums[i][1];
}

// Online softmax: turn a tile's `scores` into weights, and set `decay`, which rescales the earlier tiles.
INLINE void weigh(struct rows *restrict rows, column *restrict scores, int first, int count, float *restrict decay) {
    column top;
    memcpy(top, rows->top, sizeof top);
    for (int key = 0; key < count; key++)
#pragma omp simd
        for (int row = 0; row < ROWS; row++) {
            const int is_seen = (rows->starts[row] <= first + key) & (first + key < rows->ends[row]);
            scores[key][row] = is_seen ? scores[key][row] : -INFINITY;
            top[row] = scores[key][row] > top[row] ? scores[key][row] : top[row];
        }
#pragma omp simd
    for (int row = 0; row < ROWS; row++) {
        decay[row] = top[row] == rows->top[row] ? 1 : exponential(rows->top[row] - top[row]);
        rows->total[row] *= decay[row], rows->top[row] = top[row];
    }
    for (int key = 0; key < count; key++)
#pragma omp simd
        for (int row = 0; row < ROWS; row++) {
            scores[key][row] = scores[key][row] == -INFINITY ? 0 : exponential(scores[key][row] - top[row]);
            rows->total[row] += scores[key][row];
        }
}

// Attend `rows` to one tile. `keys` and `values` are [TILE_KEYS, head_size], and begin at the key `first`.
static void add_tile(struct rows *rows, const float *keys, const float *values, long first, long head_size,
                     float soft_cap) {
    const long count = rows->end - first < TILE_KEYS ? rows->end - first : TILE_KEYS;
    column scores[TILE_KEYS] ALIGNED = {0}, decay;
    for (long key = 0; key < count; key += WIDTH)
        accumulate(scores + key, keys + key * head_size, head_size, 1, rows->queries, head_size, WIDTH);
    for (long key = 0; soft_cap && key < count; key++)
        for (int row = 0; row < ROWS; row++) scores[key][row] = tanhf(scores[key][row] / soft_cap) * soft_cap;
    weigh(rows, scores, first, count, decay);
    long dim = 0;
    for (; dim < head_size; dim++)
        for (int half = 0; half < 2; half++) ((floats *)rows->sums[dim])[half] *= ((floats *)decay)[half];
    for (dim = 0; dim + WIDTH <= head_size; dim += WIDTH)
        accumulate(rows->sums + dim, values + dim, 1, head_size, scores, count, WIDTH);
    for (; dim < head_size; dim++) accumulate(rows->sums + dim, values + dim, 1, head_size, scores, count, 1);
}

static void attend_sets(struct rows sets[SETS], const struct paged *kv, long head_size, float soft_cap) {
    long start = INT32_MAX, end = 0, offsets[TILE_KEYS];
    for (struct rows *rows = sets; rows < sets + SETS; rows++) {
        rows->start = INT32_MAX;
        for (int row = 0; row < ROWS; row++) {
            if (!rows->total[row]) rows->top[row] = -INFINITY;  // else it begins with a sink
            if (rows->starts[row] >= rows->ends[row]) continue;
            if (rows->starts[row] < rows->start) rows->start = rows->starts[row];
            if (rows->ends[row] > rows->end) rows->end = rows->ends[row];
        }
        start = rows->start < start ? rows->start : start, end = rows->end > end ? rows->end : end;
    }
    // Copied, because keys in the pool can be 4 KiB apart, and would then map to the same CPU cache set.
    float keys[TILE_KEYS][head_size] ALIGNED, values[TILE_KEYS][head_size] ALIGNED;
    for (long first = start; first < end; first += TILE_KEYS) {
        locate(kv, first, end, offsets);
        copy_tile(keys[0], kv->keys, offsets, head_size, kv->is_fp8);
        copy_tile(values[0], kv->values, offsets, head_size, kv->is_fp8);
        for (struct rows *rows = sets; rows < sets + SETS; rows++)
            if (rows->start < first + TILE_KEYS && first < rows->end)
                add_tile(rows, keys[0], values[0], first, head_size, soft_cap);
    }
}

// `query_starts` and `table_starts` begin at the first of the `num_seqs` sequences.
void attend_prompts(long num_seqs, float *output, const float *queries, const void *keys, const void *values,
                    const int32_t *key_starts, const int32_t *key_ends, const int32_t *block_ids,
                    const int32_t *table_starts, long num_heads, long num_kv_heads, long head_size,
                    long block_size, float scale, float soft_cap, const float *sinks, int is_fp8,
                    const int32_t *query_starts) {
    const long group_size = num_heads / num_kv_heads;
#pragma omp parallel
    for (long seq = 0; seq < num_seqs; seq++) {
        const long num_rows = (query_starts[seq + 1] - query_starts[seq]) * group_size;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (long kv_head = 0; kv_head < num_kv_heads; kv_head++)
            for (long first = 0; first < num_rows; first += SETS * ROWS) {
                const long count = num_rows - first < SETS * ROWS ? num_rows - first : SETS * ROWS;
                const struct paged kv = {keys, values, block_ids + table_starts[seq], block_size,
                                         num_kv_heads * head_size, kv_head * head_size, is_fp8};
                struct rows sets[SETS] = {0};
                column memory[SETS][2][head_size] ALIGNED;
                memset(memory, 0, sizeof memory);
                for (int set = 0; set < SETS; set++)
                    sets[set].queries = memory[set][0], sets[set].sums = memory[set][1];
                long places[SETS * ROWS];
                for (long index = 0; index < count; index++) {
                    struct rows *rows = sets + index / ROWS;
                    const long row = index % ROWS, token = query_starts[seq] + (first + index) / group_size;
                    const long head = kv_head * group_size + (first + index) % group_size;
                    places[index] = (token * num_heads + head) * head_size;
                    rows->starts[row] = key_starts[token], rows->ends[row] = key_ends[token];
                    if (sinks) rows->top[row] = sinks[head], rows->total[row] = 1;
                    for (long dim = 0; dim < head_size; dim++)
                        rows->queries[dim][row] = queries[places[index] + dim] * scale;
                }
                attend_sets(sets, &kv, head_size, soft_cap);
                for (long index = 0; index < count; index++) {
                    const struct rows *rows = sets + index / ROWS;
                    const long row = index % ROWS;
                    const float share = rows->total[row] ? 1 / rows->total[row] : 0;
                    for (long dim = 0; dim < head_size; dim++)
                        output[places[index] + dim] = rows->sums[dim][row] * share;
                }
            }
    }
}
