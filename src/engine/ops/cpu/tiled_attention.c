// Attention of some rows to their keys, a tile at a time. It serves decodes and prompts alike.
//
// A row's bits depend only on its query and its keys. Tiles start at fixed places in the sequence. Each score is one
// chain of additions over the dimensions, and each result one over the keys, in which a key that the row does not see
// adds exactly 0. So rows can be grouped in any way.
#include "softmax.h"
#include "amx.h"

#define BLOCK_ROWS (LANES == 16 ? 6 : 3)  // whose sums for one strip fill the registers
#define SET_ROWS 24                       // whose scores are held at once
#define AMX_SIZE 32                       // the rows of a pass, its columns, and the bfloat16 of one of its steps
#define ALIGNED __attribute__((aligned(64)))

// The product of some rows of `factors` with one strip of a tile. The strides count words.
struct product {
    word *sums;
    const word *factors;
    const strip_row *strip;
    long sums_stride, factor_stride;
    long depth;  // the number of the strip's rows
    int adds;    // whether the sums start from their old values
};

// Neighbouring rows that have the same KV head.
struct set {
    long first_row, num_rows;
    long kv_head;
    struct range keys;  // that any of them sees
};

// What one call of `attend_rows` works on.
struct work {
    const struct row *rows;
    const struct paged *kv;
    const struct scoring *scoring;
    int in_pairs, by_amx;
    long shaped_rows;  // that AMX's registers are set up for
    long width;  // the size of a head, padded to whole pairs of vectors
    word *queries;
    float *sums;
    struct softmax *softmaxes;
    strip_row *keys, *values;  // the current tile
    struct ahead ahead;
};

// `floats` may be unaligned and may alias. Sums of that type are copied between registers at each step of a loop.
typedef float plain_floats __attribute__((vector_size(4 * LANES)));

INLINE plain_floats add_product(plain_floats sums, words terms, word factor, int in_pairs) {
#if MULTIPLIES_BFLOAT16
    if (in_pairs) return add_pairs(sums, terms, factor);
#endif
    return multiply_add((floats)terms, (floats)(factor + (words){0}), sums);
}

INLINE void add_step(plain_floats sums[][STRIP_VECTORS], const struct product *product, long step, int num_rows,
                     int num_vectors, int in_pairs) {
#pragma GCC unroll 4
    for (int vector = 0; vector < num_vectors; vector++) {
        const words terms = in_register(product->strip[step][vector]);
#pragma GCC unroll 6
        for (int row = 0; row < num_rows; row++) {
            const word factor = product->factors[row * product->factor_stride + step];
            sums[row][vector] = add_product(sums[row][vector], terms, factor, in_pairs);
        }
    }
}

INLINE void multiply_block(struct product product, int num_rows, int num_vectors, int in_pairs, struct ahead *ahead) {
    plain_floats sums[BLOCK_ROWS][STRIP_VECTORS];
#pragma GCC unroll 6
    for (int row = 0; row < num_rows; row++) {
        const floats *old = (const floats *)(product.sums + row * product.sums_stride);
#pragma GCC unroll 4
        for (int vector = 0; vector < num_vectors; vector++) sums[row][vector] = product.adds ? old[vector] : splat(0);
    }
    const char **lines = ahead->next;
    const long fetching_steps = least(product.depth, (ahead->end - lines + 1) >> 1);
    ahead->next += 2 * fetching_steps;
    for (long step = 0; step < fetching_steps; step++) {
        __builtin_prefetch(lines[2 * step], 0, 2);
        __builtin_prefetch(lines[2 * step + 1], 0, 2);
        add_step(sums, &product, step, num_rows, num_vectors, in_pairs);
    }
    for (long step = fetching_steps; step < product.depth; step++) add_step(sums, &product, step, num_rows, num_vectors, in_pairs);
#pragma GCC unroll 6
    for (int row = 0; row < num_rows; row++) {
        floats *results = (floats *)(product.sums + row * product.sums_stride);
#pragma GCC unroll 4
        for (int vector = 0; vector < num_vectors; vector++) results[vector] = (floats)in_register((words)sums[row][vector]);
    }
}

INLINE void multiply_rows(struct product product, long num_rows, int num_vectors, int in_pairs, struct ahead *ahead) {
    for (; num_rows >= BLOCK_ROWS; num_rows -= BLOCK_ROWS) {
        multiply_block(product, BLOCK_ROWS, num_vectors, in_pairs, ahead);
        product.sums += BLOCK_ROWS * product.sums_stride;
        product.factors += BLOCK_ROWS * product.factor_stride;
    }
#pragma GCC unroll 5
    for (int count = 1; count < BLOCK_ROWS; count++)
        if (num_rows == count) multiply_block(product, count, num_vectors, in_pairs, ahead);
}

INLINE void multiply_by_vectors(struct product product, long num_rows, long num_vectors, int in_pairs, struct ahead *ahead) {
    if (num_vectors == STRIP_VECTORS) return multiply_rows(product, num_rows, STRIP_VECTORS, in_pairs, ahead);
    if (num_vectors >= 2) {
        multiply_rows(product, num_rows, 2, in_pairs, ahead);
        product.sums += 2 * LANES;
        product.strip = (const strip_row *)&product.strip[0][2];
    }
    if (num_vectors % 2) multiply_rows(product, num_rows, 1, in_pairs, ahead);
}

#ifdef __AMX_BF16__
// This takes up to AMX_SIZE rows. It rounds differently from vectors, so it serves even a single row.
static void multiply_by_amx(struct work *work, struct product product, long num_rows, long num_vectors) {
    if (work->shaped_rows != num_rows) shape_pass(64, num_rows);
    work->shaped_rows = num_rows;
    const int has_32_rows = num_rows > 16;
    for (long vector = 0; vector < num_vectors; vector += 2) {
        word *sums = product.sums + vector * LANES;
        if (product.adds) load_sums(sums, 4 * product.sums_stride, has_32_rows);
        else clear_sums();
        for (long step = 0; step < product.depth; step += 16) {
            fetch_lines(&work->ahead, 16);
            ADD_STRIDED_STEP(_tile_dpbf16ps, _tile_loadd, product.factors + step, 4 * product.factor_stride,
                             &product.strip[step][vector], sizeof(strip_row), has_32_rows);
        }
        store_sums(sums, 4 * product.sums_stride, has_32_rows);
    }
}
#endif

// Compute `product` for the first `num_vectors` of its strip.
static __attribute__((noinline)) void multiply(struct work *work, const struct product *product, long num_rows, long num_vectors) {
#ifdef __AMX_BF16__
    if (work->by_amx) return multiply_by_amx(work, *product, num_rows, num_vectors);
#endif
    struct ahead ahead = work->ahead;
    if (MULTIPLIES_BFLOAT16 && work->in_pairs) multiply_by_vectors(*product, num_rows, num_vectors, 1, &ahead);
    else multiply_by_vectors(*product, num_rows, num_vectors, 0, &ahead);
    work->ahead = ahead;
}

// Set the `scores` of a set's rows for the keys in `seen`. The others may be left as they were.
static void score_keys(struct work *work, const struct set *set, struct range seen, floats scores[][TILE_VECTORS]) {
    const long height = work->width >> work->in_pairs;
    const long head_words = (work->kv->head_size + work->in_pairs) >> work->in_pairs;
    for (long key = seen.start & -STRIP; key < seen.end; key += STRIP) {
        const struct product product = {
            .sums = (word *)scores + key,
            .sums_stride = TILE_KEYS,
            .factors = work->queries + set->first_row * height,
            .factor_stride = height,
            .strip = work->keys + key / STRIP * height,
            .depth = head_words,
        };
        const int needs_half = seen.end - key <= STRIP / 2;
        multiply(work, &product, set->num_rows, needs_half ? STRIP_VECTORS / 2 : STRIP_VECTORS);
    }
}

// Turn the `scores` of a set's rows for the tile at `first` into weights.
INLINE void weigh_rows(struct work *work, const struct set *set, long first, floats scores[][TILE_VECTORS], int in_pairs) {
    const struct row *rows = work->rows + set->first_row;
    struct softmax *softmaxes = work->softmaxes + set->first_row;
    const long num_rows = set->num_rows;
    const long num_vectors = work->width / LANES;
    floats *sums = (floats *)work->sums + set->first_row * num_vectors;
    const int is_adjusted = rows->biases || work->scoring->soft_cap;
    const float scale = is_adjusted ? LOG2_E : LOG2_E * work->scoring->scale;
    for (long row = 0; is_adjusted && row < num_rows; row++) adjust_scores(scores[row], rows + row, first, work->scoring);
    for (long row = 0; row < num_rows; row++) {
        const struct range keys = {rows[row].start, rows[row].end};
        if (first < keys.start || keys.end < first + TILE_KEYS) hide_unseen(scores[row], within_tile(keys, first));
        weigh(softmaxes + row, scores[row], scale, sums + row * num_vectors, num_vectors, in_pairs);
    }
}

// Add the values of the keys in `seen` to the sums of a set's rows, by their `weights`.
static void add_values(struct work *work, const struct set *set, struct range seen, floats weights[][TILE_VECTORS]) {
    const int in_pairs = work->in_pairs;
    const struct range keys = rounded_out(seen, work->by_amx ? AMX_SIZE : 1 + in_pairs);
    const long head_size = work->kv->head_size;
    for (long dim = 0; dim < head_size; dim += STRIP) {
        const struct product product = {
            .sums = (word *)work->sums + set->first_row * work->width + dim,
            .sums_stride = work->width,
            .factors = (word *)weights + (keys.start >> in_pairs),
            .factor_stride = TILE_KEYS,
            .strip = work->values + ((dim / STRIP * TILE_KEYS + keys.start) >> in_pairs),
            .depth = (keys.end - keys.start) >> in_pairs,
            .adds = 1,
        };
        multiply(work, &product, set->num_rows, least(divide_up(head_size - dim, LANES), STRIP_VECTORS));
    }
}

// Attend a set's rows to the tile at `first`, which has been copied.
static void attend_set(struct work *work, const struct set *set, long first) {
    const struct range seen = within_tile(set->keys, first);
    if (is_empty(seen)) return;
    floats scores[AMX_SIZE][TILE_VECTORS] ALIGNED;
    score_keys(work, set, seen, scores);
    if (MULTIPLIES_BFLOAT16 && work->in_pairs) weigh_rows(work, set, first, scores, 1);
    else weigh_rows(work, set, first, scores, 0);
    add_values(work, set, seen, scores);
}

INLINE void copy_tile_as(struct work *work, long kv_head, const long *offsets, struct range seen, enum storage storage,
                         int in_pairs) {
    const long head_size = work->kv->head_size;
    const long head_start = bytes_of(kv_head * head_size, storage);
    const char *keys = (const char *)work->kv->keys + head_start;
    const char *values = (const char *)work->kv->values + head_start;
    const struct range value_keys = rounded_out(seen, work->by_amx ? AMX_SIZE : 1 + in_pairs);
    const long height = work->width >> in_pairs;
    struct ahead ahead = work->ahead;
    copy_keys(work->keys, height, keys, offsets, rounded_out(seen, LANES), head_size, storage, in_pairs, &ahead);
    copy_values(work->values, values, offsets, value_keys, head_size, storage, in_pairs, &ahead);
    work->ahead = ahead;
}

// Make a KV head's keys and values at these `offsets` the current tile.
static void copy_tile(struct work *work, long kv_head, const long *offsets, struct range seen) {
    const enum storage storage = work->kv->storage;
    if (storage == BFLOAT16) copy_tile_as(work, kv_head, offsets, seen, BFLOAT16, MULTIPLIES_BFLOAT16);
    else if (storage == FP8) copy_tile_as(work, kv_head, offsets, seen, FP8, 0);
    else copy_tile_as(work, kv_head, offsets, seen, FLOAT32, 0);
}

// Attend the `sets` to all the tiles that hold `keys`. A tile's KV heads follow each other, as they do in memory.
static void attend_tiles(struct work *work, const struct set *sets, long num_sets, struct range keys) {
    const struct paged *kv = work->kv;
    const long num_lines = 2 * TILE_KEYS * divide_up(bytes_of(kv->head_size, kv->storage), LINE);
    const char *lines[num_lines + LINE];
    long both_offsets[2][TILE_KEYS];
    long *offsets = both_offsets[0];
    long *next_offsets = both_offsets[1];
    long first = keys.start - ((keys.start - kv->first_key) & (TILE_KEYS - 1));
    locate(kv, first, within_tile(keys, first), offsets);
    work->ahead = list_lines(lines, kv, sets[0].kv_head, offsets, within_tile(keys, first));
    for (; first < keys.end; first += TILE_KEYS) {
        const struct range seen = within_tile(keys, first);
        const struct range next_seen = within_tile(keys, first + TILE_KEYS);
        if (!is_empty(next_seen)) locate(kv, first + TILE_KEYS, next_seen, next_offsets);
        for (long set = 0; set < num_sets;) {
            const long kv_head = sets[set].kv_head;
            long end = set + 1;
            while (end < num_sets && sets[end].kv_head == kv_head) end++;
            fetch_lines(&work->ahead, work->ahead.end - work->ahead.next);
            if (end < num_sets) work->ahead = list_lines(lines, kv, sets[end].kv_head, offsets, seen);
            else work->ahead = list_lines(lines, kv, sets[0].kv_head, next_offsets, next_seen);
            copy_tile(work, kv_head, offsets, seen);
            for (; set < end; set++) attend_set(work, sets + set, first);
        }
        long *spare = offsets;
        offsets = next_offsets;
        next_offsets = spare;
    }
}

INLINE struct range joined(struct range a, struct range b) {
    if (is_empty(a)) return b;
    if (is_empty(b)) return a;
    return (struct range){least(a.start, b.start), greatest(a.end, b.end)};
}

// Divide the rows into `sets` of up to `set_rows`, and return their number.
static long make_sets(struct set *sets, const struct row *rows, long num_rows, long set_rows) {
    long num_sets = 0;
    for (long row = 0; row < num_rows; num_sets++) {
        struct set set = {.first_row = row, .kv_head = rows[row].kv_head};
        for (; row < num_rows && set.num_rows < set_rows && rows[row].kv_head == set.kv_head; row++, set.num_rows++)
            set.keys = joined(set.keys, (struct range){rows[row].start, rows[row].end});
        sets[num_sets] = set;
    }
    return num_sets;
}

// Copy a row's query, rounded if it is multiplied in pairs, and start its softmax and its sums.
static void start_row(struct work *work, long index) {
    const struct row *row = work->rows + index;
    const long head_size = work->kv->head_size;
    word *query = work->queries + index * (work->width >> work->in_pairs);
    for (long dim = 0; dim < work->width; dim += LANES) {
        const long count = least(head_size - dim, LANES);
        const words part = count > 0 ? load_elements((const char *)(row->query + dim), count, FLOAT32) : (words){0};
        store_floats(query, dim, (const float *)&part, LANES, MULTIPLIES_BFLOAT16 && work->in_pairs ? BFLOAT16 : FLOAT32);
        *(floats *)(work->sums + index * work->width + dim) = splat(0);
    }
    work->softmaxes[index] = start_softmax(row->sink);
}

// Write a row's results. A row that has seen no key gets zeros.
static void finish_row(const struct work *work, long index) {
    const struct row *row = work->rows + index;
    const struct softmax *softmax = work->softmaxes + index;
    const float *sums = work->sums + index * work->width;
    const float total = sum_of_lanes(softmax->totals);
    const float share = total ? 1 / total : 0;
    for (long dim = 0; dim < work->kv->head_size; dim++) row->output[dim] = sums[dim] * share;
    if (row->log_sum) *row->log_sum = softmax->top / LOG2_E + logf(total);
}

void attend_rows(const struct row *rows, long num_rows, const struct paged *kv, const struct scoring *scoring) {
    const int in_pairs = MULTIPLIES_BFLOAT16 && kv->storage == BFLOAT16;
    const long width = divide_up(kv->head_size, 2 * LANES) * 2 * LANES;
    const long height = width >> in_pairs;
    word queries[num_rows][height] ALIGNED;
    float sums[num_rows][width] ALIGNED;
    struct softmax softmaxes[num_rows] ALIGNED;
    strip_row keys[TILE_KEYS / STRIP][height] ALIGNED;
    strip_row values[divide_up(width, STRIP)][TILE_KEYS >> in_pairs] ALIGNED;
    struct work work = {
        .rows = rows,
        .kv = kv,
        .scoring = scoring,
        .in_pairs = in_pairs,
        .width = width,
        .queries = queries[0],
        .sums = sums[0],
        .softmaxes = softmaxes,
        .keys = keys[0],
        .values = values[0],
    };
#ifdef __AMX_BF16__
    work.by_amx = has_amx && in_pairs;
#endif
    struct set sets[num_rows];
    const long num_sets = make_sets(sets, rows, num_rows, work.by_amx ? AMX_SIZE : SET_ROWS);
    struct range seen = {0};
    for (long set = 0; set < num_sets; set++) seen = joined(seen, sets[set].keys);
    for (long row = 0; row < num_rows; row++) start_row(&work, row);
    if (!is_empty(seen)) attend_tiles(&work, sets, num_sets, seen);
    for (long row = 0; row < num_rows; row++) finish_row(&work, row);
}
