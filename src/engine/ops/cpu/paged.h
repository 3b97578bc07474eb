// Reads tiles of keys and values from the KV pool, into the layout in which attention multiplies them.
//
// A tile is a matrix whose rows are summed over: the dimensions of the keys, or the keys of the values. With
// `in_pairs`, each of its words holds two bfloat16 of neighbouring rows. It is stored as strips of columns.
#include "rows.h"

#define TILE_KEYS 64
#define STRIP_VECTORS 4
#define STRIP (STRIP_VECTORS * LANES)
#define KEY_FETCH 8
#define VALUE_FETCH 2
#define LINE 64  // bytes of a cache line

typedef words strip_row[STRIP_VECTORS];

struct range {
    long start, end;
};

INLINE int is_empty(struct range range) { return range.start >= range.end; }

// Return the part of `keys` that lies in the tile at `first`, counted from there.
INLINE struct range within_tile(struct range keys, long first) {
    return (struct range){greatest(keys.start - first, 0), least(keys.end - first, TILE_KEYS)};
}

// Extend a range within a tile to multiples of `unit`, which is a power of two.
INLINE struct range rounded_out(struct range keys, long unit) {
    return (struct range){keys.start & -unit, (keys.end + unit - 1) & -unit};
}

INLINE long bytes_of(long count, enum storage storage) { return count * (bits_of(storage) / 8); }

// Find the slots of the tile at `first`, as offsets in bytes. The keys outside `seen` repeat the nearest one in it,
// since a slot that is unwritten or released may hold NaN, which a weight of 0 would not hide.
static void locate(const struct paged *kv, long first, struct range seen, long offsets[TILE_KEYS]) {
    const long slot_bytes = bytes_of(kv->slot_size, kv->storage);
    long block = (first + seen.start) / kv->block_size;
    long within = (first + seen.start) % kv->block_size;
    for (long key = seen.start; key < seen.end; block++) {
        const long count = least(kv->block_size - within, seen.end - key);
        const long first_slot = kv->table[block] * kv->block_size + within;
        for (long i = 0; i < count; i++) offsets[key + i] = (first_slot + i) * slot_bytes;
        key += count;
        within = 0;
    }
    for (long key = 0; key < seen.start; key++) offsets[key] = offsets[seen.start];
    for (long key = seen.end; key < TILE_KEYS; key++) offsets[key] = offsets[seen.end - 1];
}

// The cache lines of the next tile. They are fetched a few at a time, so that memory works while the processor does.
struct ahead {
    const char **next, **end;
};

INLINE void fetch_two_lines(struct ahead *ahead) {
    if (ahead->next >= ahead->end) return;
    __builtin_prefetch(ahead->next[0], 0, 2);
    __builtin_prefetch(ahead->next[1], 0, 2);
    ahead->next += 2;
}

INLINE void fetch_lines(struct ahead *ahead, long count) {
    for (long line = 0; line < count; line += 2) fetch_two_lines(ahead);
}

// List the lines of a head's keys and values at these `offsets`. `lines` has room for LINE more than those.
static struct ahead list_lines(const char **lines, const struct paged *kv, long kv_head, const long *offsets,
                               struct range seen) {
    typedef long addresses __attribute__((vector_size(32), aligned(8), may_alias));
    const addresses steps = {0, LINE, 2 * LINE, 3 * LINE};
    const long head_bytes = bytes_of(kv->head_size, kv->storage);
    const long num_lines = divide_up(head_bytes, LINE);
    const char *pools[] = {kv->keys, kv->values};
    const char **end = lines;
    for (int pool = 0; pool < 2; pool++)
        for (long key = seen.start; key < seen.end; key++) {
            const long head = (long)pools[pool] + offsets[key] + kv_head * head_bytes;
            for (long line = 0; line < num_lines; line += 4) *(addresses *)(end + line) = head + line * LINE + steps;
            end += num_lines;
        }
    return (struct ahead){lines, end};
}

// Load the first `count` bytes of a vector. The rest are 0.
INLINE words load_bytes(const char *bytes, long count) {
#ifdef __AVX512BW__
    return (words)_mm512_maskz_loadu_epi8(~0ull >> (64 - count), bytes);
#else
    words vector = {0};
    memcpy(&vector, bytes, count);
    return vector;
#endif
}

// Load `count` elements as float32. The other lanes are 0.
INLINE words load_elements(const char *elements, long count, enum storage storage) {
    if (count == LANES) return (words)load_floats(elements, 0, storage);
    const words padded = load_bytes(elements, bytes_of(count, storage));
    return (words)load_floats(&padded, 0, storage);
}

// Load `count` bfloat16 as they are, two to a word. The rest are 0.
INLINE words load_pairs(const char *elements, long count) {
    return count == 2 * LANES ? *(const words *)elements : load_bytes(elements, 2 * count);
}

// Transpose `count` dimensions of LANES keys into the first vector of each of the `rows`.
INLINE void turn_keys(strip_row *rows, const char *keys, const long *offsets, long count, enum storage storage,
                      int in_pairs) {
    words square[LANES];
#pragma GCC unroll 16
    for (int key = 0; key < LANES; key++) {
        const char *elements = keys + offsets[key];
        square[key] = storage == BFLOAT16 ? load_pairs(elements, count) : load_elements(elements, count, storage);
    }
    transpose_square(square);
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++) {
        if (storage == BFLOAT16 && !in_pairs) {
            rows[2 * row][0] = square[row] << 16;
            rows[2 * row + 1][0] = square[row] & 0xFFFF0000;
        } else {
            rows[row][0] = square[row];
        }
    }
}

// Fill a tile, whose strips have `height` rows, with the keys in `copied`. A key is a column, and the others are 0.
INLINE void copy_keys(strip_row *tile, long height, const char *keys, const long *offsets, struct range copied,
                      long head_size, enum storage storage, int in_pairs, struct ahead *ahead) {
    const long step = storage == BFLOAT16 ? 2 * LANES : LANES;
    for (long key = 0; key < TILE_KEYS; key += LANES) {
        strip_row *rows = (strip_row *)&tile[key / STRIP * height][key % STRIP / LANES];
        if (key < copied.start || copied.end <= key) {
            for (long row = 0; row < height; row++) rows[row][0] = (words){0};
            continue;
        }
        for (long dim = 0; dim < head_size; dim += step) {
            const char *elements = keys + bytes_of(dim, storage);
            strip_row *target = rows + (dim >> in_pairs);
            fetch_lines(ahead, KEY_FETCH);
            if (dim + step <= head_size) turn_keys(target, elements, offsets + key, step, storage, in_pairs);
            else turn_keys(target, elements, offsets + key, head_size - dim, storage, in_pairs);
        }
    }
}

// Return `count` dimensions of the value at the first of `offsets`, or their pairs with those of the second.
INLINE words load_values(const char *values, const long *offsets, long count, enum storage storage, int in_pairs) {
    const words first = load_elements(values + offsets[0], count, storage);
    if (!in_pairs) return first;
    return first >> 16 | load_elements(values + offsets[1], count, storage);
}

// Fill the rows of a tile for the keys in `copied` with their values. A dimension is a column.
INLINE void copy_values(strip_row *tile, const char *values, const long *offsets, struct range copied, long head_size,
                        enum storage storage, int in_pairs, struct ahead *ahead) {
    const long height = TILE_KEYS >> in_pairs;
    for (long key = copied.start; key < copied.end; key += 1 + in_pairs) {
        strip_row *row = tile + (key >> in_pairs);
        long dim = 0;
        for (; dim + STRIP <= head_size; dim += STRIP, row += height) {
            fetch_lines(ahead, VALUE_FETCH);
#pragma GCC unroll 4
            for (int vector = 0; vector < STRIP_VECTORS; vector++) {
                const char *elements = values + bytes_of(dim + vector * LANES, storage);
                (*row)[vector] = load_values(elements, offsets + key, LANES, storage, in_pairs);
            }
        }
        for (words *vector = *row; dim < head_size; dim += LANES, vector++) {
            const long count = least(head_size - dim, LANES);
            *vector = load_values(values + bytes_of(dim, storage), offsets + key, count, storage, in_pairs);
        }
    }
}
