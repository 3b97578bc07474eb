// Attention of some rows to their keys, a tile at a time. It serves decodes and prompts alike.
//
// A row's bits depend only on its query and its keys. Tiles start at fixed places in the sequence. Each score is one
// chain of additions over the dimensions, and each result one over the keys, in which a key that the row does not see
// adds exactly 0. So rows can be grouped in any way.
#include "kv_product.h"
#include "softmax.h"

#define SET_ROWS 24      // whose scores are held at once
#define FEW_ROWS 6       // for so few, a copy of the values costs more than it saves
#define PAGE_BYTES 4096  // of the processor's memory, not of the KV pool
#define RUN_BYTES 512    // that are fetched together from each such page
#define ROWS_AHEAD 8     // whose queries are being fetched
#define ALIGNED __attribute__((aligned(64)))

typedef floats tile_scores[TILE_VECTORS];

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
    int in_pairs;
    int by_amx;        // it rounds differently from vectors, so it serves even a single row
    long shaped_rows;  // that AMX's registers are set up for
    long key_unit;     // the keys of one step of the product with the values
    long width;        // the size of a head, padded to whole pairs of vectors

    // These have an entry for each row.
    word *queries;
    float *sums;
    struct softmax *softmaxes;

    // The current tile. Its values are in `values`, unless they are read from `pool_values` at the `offsets`.
    strip_row *keys, *values;
    const char *pool_values;
    const long *offsets;
    struct ahead ahead;
};

static void multiply(struct work *work, const struct product *product) {
#ifdef __AMX_BF16__
    if (work->by_amx) {
        if (work->shaped_rows != product->num_rows) shape_pass(64, product->num_rows);
        work->shaped_rows = product->num_rows;
        return multiply_by_amx(product, &work->ahead);
    }
#endif
    if (product->pool) multiply_in_pool(product, work->kv->storage, &work->ahead);
    else multiply_by_vectors(product, work->in_pairs, &work->ahead);
}

// Set the `scores` of a set's rows for the keys in `seen`. The others may be left as they were.
static void score_keys(struct work *work, const struct set *set, struct range seen, tile_scores *scores) {
    const long height = work->width >> work->in_pairs;
    for (long key = seen.start & -STRIP; key < seen.end; key += STRIP) {
        const struct product product = {
            .sums = (word *)scores + key,
            .factors = work->queries + set->first_row * height,
            .num_rows = set->num_rows,
            .sums_stride = TILE_KEYS,
            .factor_stride = height,
            .num_vectors = seen.end - key <= STRIP / 2 ? STRIP_VECTORS / 2 : STRIP_VECTORS,
            .depth = (work->kv->head_size + work->in_pairs) >> work->in_pairs,
            .strip = work->keys + key / STRIP * height,
        };
        multiply(work, &product);
    }
}

// Turn the `scores` of a set's rows for the tile at `first` into weights.
INLINE void weigh_rows(struct work *work, const struct set *set, long first, tile_scores *scores, int in_pairs) {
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
static void add_values(struct work *work, const struct set *set, struct range seen, tile_scores *weights) {
    const int in_pairs = work->in_pairs;
    const struct range keys = rounded_out(seen, work->key_unit);
    const long head_size = work->kv->head_size;
    for (long dim = 0; dim < head_size; dim += STRIP) {
        const struct product product = {
            .sums = (word *)work->sums + set->first_row * work->width + dim,
            .factors = (word *)weights + (keys.start >> in_pairs),
            .num_rows = set->num_rows,
            .sums_stride = work->width,
            .factor_stride = TILE_KEYS,
            .num_vectors = least(divide_up(head_size - dim, LANES), STRIP_VECTORS),
            .depth = (keys.end - keys.start) >> in_pairs,
            .adds = 1,
            .strip = work->values + ((dim / STRIP * TILE_KEYS + keys.start) >> in_pairs),
            .pool = work->pool_values ? work->pool_values + bytes_of(dim, work->kv->storage) : NULL,
            .offsets = work->offsets + keys.start,
        };
        multiply(work, &product);
    }
}

// The rows of a head lie a whole token apart, where the processor does not look ahead by itself.
INLINE void fetch_head(const float *head, long head_size) {
    for (long dim = 0; dim < head_size; dim += LINE / 4) fetch_line((const char *)(head + dim));
}

// Attend a set's rows to the tile at `first`, which is the current one.
static void attend_set(struct work *work, const struct set *set, long first) {
    const struct range seen = within_tile(set->keys, first);
    if (is_empty(seen)) return;
    const int is_last_tile = set->keys.end <= first + TILE_KEYS;
    for (long row = 0; is_last_tile && row < set->num_rows; row++)
        fetch_head(work->rows[set->first_row + row].output, work->kv->head_size);
    tile_scores scores[AMX_SIZE] ALIGNED;
    score_keys(work, set, seen, scores);
    if (MULTIPLIES_BFLOAT16 && work->in_pairs) weigh_rows(work, set, first, scores, 1);
    else weigh_rows(work, set, first, scores, 0);
    add_values(work, set, seen, scores);
}

INLINE void load_tile_as(struct work *work, const struct bundle *tile, const struct set *first_set, enum storage storage,
                         int in_pairs) {
    const long head_size = work->kv->head_size;
    const long head_start = bytes_of(first_set->kv_head * head_size, storage);
    const char *keys = (const char *)work->kv->keys + head_start;
    const char *values = (const char *)work->kv->values + head_start;
    const int copies_values = in_pairs || head_size % STRIP || first_set->num_rows > FEW_ROWS;
    const struct range key_columns = rounded_out(tile->keys, LANES);
    const struct range value_rows = rounded_out(tile->keys, work->key_unit);
    const long height = work->width >> in_pairs;
    struct ahead ahead = work->ahead;
    copy_keys(work->keys, height, keys, tile->offsets, key_columns, head_size, storage, in_pairs, &ahead);
    if (copies_values) copy_values(work->values, values, tile->offsets, value_rows, head_size, storage, in_pairs, &ahead);
    work->pool_values = copies_values ? NULL : values;
    work->offsets = tile->offsets;
    work->ahead = ahead;
}

// Make `tile` the current one, for the KV head whose rows begin with `first_set`.
static void load_tile(struct work *work, const struct bundle *tile, const struct set *first_set) {
    const enum storage storage = work->kv->storage;
    if (storage == BFLOAT16) load_tile_as(work, tile, first_set, BFLOAT16, MULTIPLIES_BFLOAT16);
    else if (storage == FP8) load_tile_as(work, tile, first_set, FP8, 0);
    else load_tile_as(work, tile, first_set, FLOAT32, 0);
}

// Attend the sets from `set` on to a `bundle`, and meanwhile fetch the `next`. Return the first set of a later KV head.
static const struct set *attend_bundle(struct work *work, const struct set *set, const struct set *end,
                                       const struct bundle *bundle, const struct bundle *next, const char **lines) {
    const struct range heads = bundle->heads;
    for (long kv_head = heads.start; kv_head < heads.end; kv_head++) {
        fetch_lines(&work->ahead, work->ahead.end - work->ahead.next);
        work->ahead = list_lines(lines, work->kv, next, kv_head - heads.start, heads.end - heads.start);
        load_tile(work, bundle, set);
        for (; set < end && set->kv_head == kv_head; set++) attend_set(work, set, bundle->first);
    }
    return set;
}

// Return the `heads` of the tile at `first` that holds some of `keys`. Its slots are written to `offsets`.
INLINE struct bundle located(const struct paged *kv, long first, struct range keys, struct range heads, long *offsets) {
    const struct range seen = within_tile(keys, first);
    if (!is_empty(seen)) locate(kv, first, seen, offsets);
    return (struct bundle){.first = first, .offsets = offsets, .keys = seen, .heads = heads};
}

// Attend the `sets` to all the tiles that hold `keys`. A tile's KV heads follow each other, as they do in memory.
static void attend_tiles(struct work *work, const struct set *sets, long num_sets, struct range keys) {
    const struct paged *kv = work->kv;
    const long end_head = sets[num_sets - 1].kv_head + 1;
    // Where each key has a page of memory to itself, one small head of it is too little to read at a time.
    const long head_bytes = bytes_of(kv->head_size, kv->storage);
    const int are_far_apart = bytes_of(kv->slot_size, kv->storage) >= PAGE_BYTES;
    const long bundle_heads = are_far_apart ? divide_up(RUN_BYTES, head_bytes) : 1;
    const struct range first_heads = {sets->kv_head, least(sets->kv_head + bundle_heads, end_head)};
    const char *lines[2 * TILE_KEYS * divide_up(bundle_heads * head_bytes, LINE) + SPARE_LINES];
    long offsets[2][TILE_KEYS];  // of this tile and of the next, by turns

    const long first = keys.start - ((keys.start - kv->first_key) & (TILE_KEYS - 1));
    struct bundle bundle = located(kv, first, keys, first_heads, offsets[0]);
    work->ahead = list_lines(lines, kv, &bundle, 0, 1);
    for (long tile = 1; bundle.first < keys.end; tile++) {
        const struct bundle next_tile = located(kv, bundle.first + TILE_KEYS, keys, first_heads, offsets[tile % 2]);
        for (const struct set *set = sets; set < sets + num_sets;) {
            struct bundle next = bundle;
            next.heads = (struct range){bundle.heads.end, least(bundle.heads.end + bundle_heads, end_head)};
            if (is_empty(next.heads)) next = next_tile;
            set = attend_bundle(work, set, sets + num_sets, &bundle, &next, lines);
            bundle = next;
        }
    }
}

// Divide the rows into `sets` of up to `set_rows`, and return their number.
static long make_sets(struct set *sets, const struct row *rows, long num_rows, long set_rows) {
    long num_sets = 0;
    for (long row = 0; row < num_rows; num_sets++) {
        struct set set = {.first_row = row, .kv_head = rows[row].kv_head};
        const long end = least(row + set_rows, num_rows);
        for (; row < end && rows[row].kv_head == set.kv_head; row++)
            set.keys = joined(set.keys, (struct range){rows[row].start, rows[row].end});
        set.num_rows = row - set.first_row;
        sets[num_sets] = set;
    }
    return num_sets;
}

// Copy a row's query, rounded if it is multiplied in pairs, and start its softmax and its sums.
static void start_row(struct work *work, long index) {
    const struct row *row = work->rows + index;
    const long head_size = work->kv->head_size;
    word *query = work->queries + index * (work->width >> work->in_pairs);
    const enum storage storage = MULTIPLIES_BFLOAT16 && work->in_pairs ? BFLOAT16 : FLOAT32;
    for (long dim = 0; dim < work->width; dim += LANES) {
        const long count = least(head_size - dim, LANES);
        const words part = count > 0 ? load_elements((const char *)(row->query + dim), count, FLOAT32) : (words){0};
        store_floats(query, dim, (const float *)&part, LANES, storage);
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
    work.key_unit = work.by_amx ? AMX_SIZE : 1 + in_pairs;
    struct set sets[num_rows];
    const long num_sets = make_sets(sets, rows, num_rows, work.by_amx ? AMX_SIZE : SET_ROWS);
    struct range seen = {0};
    for (long set = 0; set < num_sets; set++) seen = joined(seen, sets[set].keys);
    for (long row = 0; row < num_rows; row++) {
        if (row + ROWS_AHEAD < num_rows) fetch_head(rows[row + ROWS_AHEAD].query, kv->head_size);
        start_row(&work, row);
    }
    if (!is_empty(seen)) attend_tiles(&work, sets, num_sets, seen);
    for (long row = 0; row < num_rows; row++) finish_row(&work, row);
}
