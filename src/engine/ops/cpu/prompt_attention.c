// Paged attention for sequences with many queries (prefill). A vector lane is one row: a head of
// a token. The softmax then needs no sums across lanes, and keys and values are read one element at a time.
// With `in_pairs`, each number that is multiplied is a word of two bfloat16, along the sum.
#include <math.h>
#include <omp.h>
#include <string.h>

#include "rows.h"
#include "amx.h"

#define WIDTH (LANES == 16 ? 8 : 4)  // results in one pass: their sums hide a multiplication's latency

INLINE floats add_product(floats sums, floats terms, const number *factor, int in_pairs) {
#if MULTIPLIES_BFLOAT16
    if (in_pairs) return add_pairs(sums, (words)terms, *(const word *)factor);
#endif
    return sums + *factor * terms;
}

// Make the pairs of two columns, rounded to the nearest.
INLINE void pair_up(column target, const column first, const column second) {
    for (int half = 0; half < 2; half++)
        ((words *)target)[half] = (((const words *)first)[half] + 0x8000) >> 16 | ((((const words *)second)[half] + 0x8000) & 0xFFFF0000);
}

// results[i] = results[i] * decay + the sum over n of factors[i * i_stride + n * n_stride] * terms[n]
INLINE void accumulate(column *results, const floats *decay, const number *factors, long i_stride, long n_stride,
                       column *terms, long count, int width, int in_pairs) {
    floats sums[WIDTH][2] = {0};
#pragma GCC unroll 8
    for (int i = 0; i < width; i++)
        for (int half = 0; decay && half < 2; half++) sums[i][half] = ((floats *)results[i])[half] * decay[half];
#pragma GCC unroll 2
    for (long n = 0; n < count; n++)
#pragma GCC unroll 8
        for (int i = 0; i < width; i++)
            for (int half = 0; half < 2; half++)
                sums[i][half] = add_product(sums[i][half], ((floats *)terms[n])[half], factors + i * i_stride + n * n_stride, in_pairs);
#pragma GCC unroll 8
    for (int i = 0; i < width; i++) ((floats *)results[i])[0] = sums[i][0], ((floats *)results[i])[1] = sums[i][1];
}

INLINE floats chosen(words mask, floats when_set, floats otherwise) {
    return (floats)((mask & (words)when_set) | (~mask & (words)otherwise));
}

INLINE floats larger(floats a, floats b) {
#ifdef __AVX512F__
    return _mm512_max_ps(a, b);
#else
    return chosen((words)(a > b), a, b);
#endif
}

// e^x for x <= 0, to the precision that the weights will have. Far below 0, and for -inf, it is 0.
INLINE floats weight_of(floats x, int in_pairs) {
#if MULTIPLIES_BFLOAT16
    if (in_pairs) {
        const floats power = _mm512_max_ps(-200 + (floats){0}, x * 1.44269504f), r = _mm512_reduce_ps(power, 9);  // less its floor
        return _mm512_scalef_ps(1 + r * (0.69511679f + r * (0.22764499f + r * 0.07706704f)), power);
    }
#endif
    return chosen((words)(x < -87.0f), (floats){0}, decayed(x));
}

// Add the relative bias to a tile's `scores`, which are not yet scaled. A key earlier is as far as a token later. So
// the biases of the last key, for these rows and those after them, hold every key's column as a contiguous run.
static void add_bias(const struct rows *rows, column *scores, long first, long count, float scale) {
    const long group_size = rows->bias.num_heads, length = (count - 1) * group_size + ROWS;
    const float unscale = 1 / scale;
    float biases[length];
    long head = rows->first_row % group_size, distance = first + count - 1 - rows->first_row / group_size;
    for (long row = 0; row < length; row++) {
        biases[row] = bias_at(&rows->bias, head, distance) * unscale;
        if (++head == group_size) head = 0, distance--;
    }
    for (long key = 0; key < count; key++) {
        const floats *run = (const floats *)(biases + (count - 1 - key) * group_size);
        for (int half = 0; half < 2; half++) ((floats *)scores[key])[half] += run[half];
    }
}

// Online softmax: turn a tile's `scores` into weights, and set `decay`, which rescales the earlier tiles.
INLINE void weigh(struct rows *restrict rows, column *restrict scores, int first, int count, float scale,
                  floats decay[2], int in_pairs) {
    typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
    const floats hidden = -INFINITY + (floats){0}, *old_top = (floats *)rows->top;
    for (int key = 0; key < count; key++)
        for (int half = 0; half < 2 && (first + key < rows->latest_start || rows->earliest_end <= first + key); half++) {
            const ints is_seen = (((ints *)rows->starts)[half] <= first + key) & (first + key < ((ints *)rows->ends)[half]);
            ((floats *)scores[key])[half] = chosen((words)is_seen, ((floats *)scores[key])[half], hidden);
        }
    floats top[2] = {hidden, hidden}, total[2] = {0}, base[2];
    for (int key = 0; key < count; key++)
        for (int half = 0; half < 2; half++) top[half] = larger(((floats *)scores[key])[half], top[half]);
    for (int half = 0; half < 2; half++) {
        top[half] = larger(top[half] * scale, old_top[half]);
        base[half] = chosen((words)(top[half] == hidden), (floats){0}, top[half]);  // a row that has seen no key
    }
    for (int key = 0; key < count; key++)
        for (int half = 0; half < 2; half++) {
            floats *own = (floats *)scores[key] + half;
            total[half] += *own = weight_of(*own * scale - base[half], in_pairs);
        }
    for (int half = 0; half < 2; half++) {
        decay[half] = weight_of(old_top[half] - base[half], in_pairs);
        ((floats *)rows->total)[half] = ((floats *)rows->total)[half] * decay[half] + total[half];
        ((floats *)rows->top)[half] = top[half];
    }
}

// Attend `rows` to one tile. `keys` and `values` are [TILE_KEYS, head_size], and begin at the key `first`.
INLINE void add_tile(struct rows *rows, const number *keys, const number *values, long first, long head_size,
                     float scale, float soft_cap, int in_pairs) {
    long count = rows->end - first < TILE_KEYS ? rows->end - first : TILE_KEYS, dim = 0;
    const long width = head_size >> in_pairs;
    column scores[TILE_KEYS] ALIGNED;
    floats decay[2];
    count += count & in_pairs;
    for (long key = 0; key < count; key += WIDTH)
        accumulate(scores + key, NULL, keys + key * width, width, 1, rows->queries, width, WIDTH, in_pairs);
    if (rows->bias.table) add_bias(rows, scores, first, count, scale);
    for (long key = 0; soft_cap && key < count; key++)
        for (int row = 0; row < ROWS; row++) scores[key][row] = tanhf(scores[key][row] * scale / soft_cap);
    weigh(rows, scores, first, count, soft_cap ? soft_cap : scale, decay, in_pairs);
    count >>= in_pairs;
    for (long pair = 0; in_pairs && pair < count; pair++) pair_up(scores[pair], scores[2 * pair], scores[2 * pair + 1]);
    for (; dim + WIDTH <= head_size; dim += WIDTH)
        accumulate(rows->sums + dim, decay, values + dim, 1, head_size, scores, count, WIDTH, in_pairs);
    for (; dim < head_size; dim++) accumulate(rows->sums + dim, decay, values + dim, 1, head_size, scores, count, 1, in_pairs);
}

// Copy the heads at these `offsets` in `pool` to `tile`, as float32 [TILE_KEYS, head_size].
INLINE void copy_tile(number *restrict tile, const void *pool, const long *offsets, long head_size, enum storage storage) {
    for (long key = 0; key < TILE_KEYS; key++, tile += head_size) {
        long dim = 0;
        for (; dim + LANES <= head_size; dim += LANES) *(floats *)(tile + dim) = load_floats(pool, offsets[key] + dim, storage);
        for (; dim < head_size; dim++) tile[dim] = load_float(pool, offsets[key] + dim, storage);
    }
}

// Copy a tile of a bfloat16 pool. The keys' pairs are two dimensions, and the values' are two keys.
INLINE void copy_pairs(bits16 *restrict keys, word *restrict values, const struct paged *kv, const long *offsets, long head_size) {
    for (long key = 0; key < TILE_KEYS; key++) memcpy(keys + key * head_size, (const bits16 *)kv->keys + offsets[key], 2 * head_size);
    for (long key = 0; key < TILE_KEYS; key += 2, values += head_size) {
        const bits16 *first = (const bits16 *)kv->values + offsets[key], *second = (const bits16 *)kv->values + offsets[key + 1];
        for (long dim = 0; dim < head_size; dim++) values[dim] = first[dim] | (uint32_t)second[dim] << 16;
    }
}

#ifdef __AMX_BF16__
#define AMX_KEYS (4 * TILE_KEYS)  // so that the sums are seldom rescaled

// results = 32 rows of `count` pairs each, `stride` words apart, times the `count` columns of pairs in `terms`
INLINE void multiply_columns(column *results, const word *pairs, long stride, column *terms, long count) {
    clear_sums();
    for (long at = 0; at < count; at += 16) ADD_STEP(_tile_dpbf16ps, pairs + at, 4 * stride, terms + at, 1);
    store_sums(results, sizeof(column), 1);
}

// Attend `sets` to the keys from `start` to `end`. `head_size` is a multiple of 32.
static void attend_by_amx(struct rows sets[SETS], const struct paged *kv, long start, long end, long head_size, float scale) {
    word keys[AMX_KEYS][head_size / 2] ALIGNED, paired[TILE_KEYS / 2][head_size] ALIGNED, values[head_size][AMX_KEYS / 2] ALIGNED;
    column scores[AMX_KEYS] ALIGNED, sums[head_size] ALIGNED;
    long offsets[TILE_KEYS];
    shape_registers(64);
    for (long first = start; first < end; first += AMX_KEYS) {
        for (long key = 0; key < AMX_KEYS && first + key < end; key += TILE_KEYS) {
            locate(kv, first + key, end, offsets);
            copy_pairs((bits16 *)keys[key], paired[0], kv, offsets, head_size);
            for (long dim = 0; dim < head_size; dim += 16) transpose(values[dim] + key / 2, AMX_KEYS / 2, paired[0] + dim, head_size);
        }
        for (struct rows *rows = sets; rows < sets + SETS; rows++) {
            if (first + AMX_KEYS <= rows->start || rows->end <= first) continue;
            const long count = rows->end - first < AMX_KEYS ? (rows->end - first + 31) & -32 : AMX_KEYS;
            floats decay[2];
            for (long key = 0; key < count; key += 32) multiply_columns(scores + key, keys[key], head_size / 2, rows->queries, head_size / 2);
            if (rows->bias.table) add_bias(rows, scores, first, count, scale);
            weigh(rows, scores, first, count, scale, decay, 1);
            for (long pair = 0; pair < count / 2; pair++) pair_up(scores[pair], scores[2 * pair], scores[2 * pair + 1]);
            for (long dim = 0; dim < head_size; dim += 32) multiply_columns(sums + dim, values[dim], AMX_KEYS / 2, scores, count / 2);
            for (long dim = 0; dim < head_size; dim++)
                for (int half = 0; half < 2; half++)
                    ((floats *)rows->sums[dim])[half] = ((floats *)rows->sums[dim])[half] * decay[half] + ((floats *)sums[dim])[half];
        }
    }
}
#endif

void attend_sets(struct rows sets[SETS], const struct paged *kv, long head_size, float scale, float soft_cap) {
    const int in_pairs = MULTIPLIES_BFLOAT16 && kv->storage == BFLOAT16 && head_size % 2 == 0;
    long start = INT32_MAX, end = 0, offsets[TILE_KEYS];
    for (struct rows *rows = sets; rows < sets + SETS; rows++) {
        for (long pair = 0; in_pairs && pair < head_size / 2; pair++)
            pair_up(rows->queries[pair], rows->queries[2 * pair], rows->queries[2 * pair + 1]);
        rows->start = rows->earliest_end = INT32_MAX;
        for (int row = 0; row < ROWS; row++) {
            if (!rows->total[row]) rows->top[row] = -INFINITY;  // else it begins with a sink
            if (rows->starts[row] > rows->latest_start) rows->latest_start = rows->starts[row];
            if (rows->ends[row] < rows->earliest_end) rows->earliest_end = rows->ends[row];
            if (rows->starts[row] >= rows->ends[row]) continue;
            if (rows->starts[row] < rows->start) rows->start = rows->starts[row];
            if (rows->ends[row] > rows->end) rows->end = rows->ends[row];
        }
        start = rows->start < start ? rows->start : start, end = rows->end > end ? rows->end : end;
    }
#ifdef __AMX_BF16__
    if (has_amx && in_pairs && head_size % 32 == 0 && !soft_cap) return attend_by_amx(sets, kv, start, end, head_size, scale);
#endif
    // Copied, because keys in the pool can be 4 KiB apart, and would then map to the same CPU cache set.
    number keys[TILE_KEYS][head_size] ALIGNED, values[TILE_KEYS][head_size] ALIGNED;
    for (long first = start; first < end; first += TILE_KEYS) {
        locate(kv, first, end, offsets);
        if (in_pairs) {
            copy_pairs((bits16 *)keys[0], (word *)values[0], kv, offsets, head_size);
        } else {
            copy_tile(keys[0], kv->keys, offsets, head_size, kv->storage);
            copy_tile(values[0], kv->values, offsets, head_size, kv->storage);
        }
        for (struct rows *rows = sets; rows < sets + SETS; rows++) {
            if (first + TILE_KEYS <= rows->start || rows->end <= first) continue;
            if (in_pairs) add_tile(rows, keys[0], values[0], first, head_size, scale, soft_cap, 1);
            else add_tile(rows, keys[0], values[0], first, head_size, scale, soft_cap, 0);
        }
    }
}

// Copy between `count` heads at these `places` in `heads` and the same number of lanes of `columns`.
INLINE void turn_heads(float *heads, const long *places, long count, number *columns, long head_size, int to_columns) {
    floats square[LANES] = {0};
    long dim = 0;
    for (; dim + LANES <= head_size; dim += LANES) {
        if (!to_columns) transpose(square, LANES, columns + dim * ROWS, ROWS);
        for (long row = 0; row < count; row++) {
            if (to_columns) square[row] = *(floats *)(heads + places[row] + dim);
            else *(floats *)(heads + places[row] + dim) = square[row];
        }
        if (to_columns) transpose(columns + dim * ROWS, ROWS, square, LANES);
    }
    for (; dim < head_size; dim++)
        for (long row = 0; row < count; row++) {
            if (to_columns) columns[dim * ROWS + row] = heads[places[row] + dim];
            else heads[places[row] + dim] = columns[dim * ROWS + row];
        }
}

// `query_starts` and `table_starts` begin at the first of the `num_seqs` sequences. The strides are from one token to the next.
// `log_sums` may be null. Otherwise it gets the logarithm of each softmax's denominator.
void attend_prompts(long num_seqs, float *output, const float *queries, const void *keys, const void *values,
                    const int32_t *key_starts, const int32_t *key_ends, const int32_t *block_ids,
                    const int32_t *table_starts, long num_heads, long num_kv_heads, long head_size,
                    long block_size, float scale, float soft_cap, const float *sinks, enum storage storage,
                    const float *bias_table, const int32_t *positions, long bias_reach,
                    const int32_t *query_starts, long query_stride, long kv_stride, float *log_sums) {
    const long group_size = num_heads / num_kv_heads;
#pragma omp parallel
    for (long seq = 0; seq < num_seqs; seq++) {
        const long num_rows = (query_starts[seq + 1] - query_starts[seq]) * group_size;
        // Of a short sequence, a thread takes neighbouring heads, which share cache lines.
        const long share = num_kv_heads / omp_get_num_threads();
        const long heads_at_once = num_rows <= SETS * ROWS && share ? share : 1;
#pragma omp for collapse(2) schedule(dynamic, heads_at_once) nowait
        for (long kv_head = 0; kv_head < num_kv_heads; kv_head++)
            for (long first = 0; first < num_rows; first += SETS * ROWS) {
                const long count = num_rows - first < SETS * ROWS ? num_rows - first : SETS * ROWS;
                const struct paged kv = {keys, values, block_ids + table_starts[seq], block_size,
                                         kv_stride, kv_head * head_size, storage};
                struct rows sets[SETS] = {0};
                column memory[SETS][2][head_size] ALIGNED;
                memset(memory, 0, (count + ROWS - 1) / ROWS * sizeof memory[0]);  // the other sets see no keys
                for (int set = 0; set < SETS; set++)
                    sets[set].queries = memory[set][0], sets[set].sums = memory[set][1];
                for (int set = 0; bias_table && set < SETS; set++) {
                    sets[set].bias = bias_of_group(bias_table, bias_reach, kv_head, group_size);
                    sets[set].first_row = positions[query_starts[seq]] * group_size + first + set * ROWS;
                }
                long places[SETS * ROWS], query_places[SETS * ROWS];
                for (long index = 0; index < count; index++) {
                    struct rows *rows = sets + index / ROWS;
                    const long row = index % ROWS, token = query_starts[seq] + (first + index) / group_size;
                    const long head = kv_head * group_size + (first + index) % group_size;
                    places[index] = (token * num_heads + head) * head_size;
                    query_places[index] = token * query_stride + head * head_size;
                    rows->starts[row] = key_starts[token], rows->ends[row] = key_ends[token];
                    if (sinks) rows->top[row] = sinks[head], rows->total[row] = 1;
                }
                for (long at = 0; at < count; at += LANES)
                    turn_heads((float *)queries, query_places + at, count - at < LANES ? count - at : LANES,
                               sets[at / ROWS].queries[0] + at % ROWS, head_size, 1);
                attend_sets(sets, &kv, head_size, scale, soft_cap);
                for (long index = 0; log_sums && index < count; index++) {
                    const struct rows *rows = sets + index / ROWS;
                    log_sums[places[index] / head_size] = rows->top[index % ROWS] + logf(rows->total[index % ROWS]);
                }
                for (long at = 0; at < count; at += LANES) {
                    number *sums = sets[at / ROWS].sums[0] + at % ROWS;
                    const floats total = *(floats *)(sets[at / ROWS].total + at % ROWS);
                    const floats share = chosen((words)(total != 0), 1 / total, (floats){0});
                    for (long dim = 0; dim < head_size; dim++) *(floats *)(sums + dim * ROWS) *= share;
                    turn_heads(output, places + at, count - at < LANES ? count - at : LANES, sums, head_size, 0);
                }
            }
    }
}
