// Finds a tile of keys in the KV pool, and fetches it into the processor's cache before it is needed.
#pragma once
#include "rows.h"

#define TILE_KEYS 64
#define LINE 64  // bytes of a cache line
#define SPARE_LINES 3  // that `list_lines` may write past the end of its list

struct range {
    long start, end;
};

INLINE int is_empty(struct range range) { return range.start >= range.end; }

// Return the least range that holds both.
INLINE struct range joined(struct range a, struct range b) {
    if (is_empty(a)) return b;
    if (is_empty(b)) return a;
    return (struct range){least(a.start, b.start), greatest(a.end, b.end)};
}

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

// The cache lines that are needed next. They are fetched a few at a time, so that memory works while the processor does.
struct ahead {
    const char **next, **end;
};

INLINE void fetch_line(const char *line) { __builtin_prefetch(line, 0, 2); }

// Fetch the next `count` lines, if so many are left.
INLINE void fetch_lines(struct ahead *ahead, long count) {
    if (ahead->end - ahead->next < count) return;
    for (long line = 0; line < count; line++) fetch_line(ahead->next[line]);
    ahead->next += count;
}

// Some neighbouring KV heads of one tile.
struct bundle {
    long first;           // the tile's first key
    const long *offsets;  // from `locate`
    struct range keys;    // within the tile
    struct range heads;
};

// List in `lines` one of the `num_parts` of a bundle's keys and values.
static struct ahead list_lines(const char **lines, const struct paged *kv, const struct bundle *bundle, int part,
                               int num_parts) {
    typedef long addresses __attribute__((vector_size(32), aligned(8), may_alias));
    const addresses steps = {0, LINE, 2 * LINE, 3 * LINE};
    const long head_bytes = bytes_of(kv->head_size, kv->storage);
    const long num_lines = divide_up((bundle->heads.end - bundle->heads.start) * head_bytes, LINE);
    const int num_keys = greatest(bundle->keys.end - bundle->keys.start, 0);
    const long first_key = bundle->keys.start + num_keys * part / num_parts;
    const long end_key = bundle->keys.start + num_keys * (part + 1) / num_parts;
    const long *offsets = bundle->offsets;
    const char *pools[] = {kv->keys, kv->values};
    const int num_pools = kv->values == kv->keys ? 1 : 2;
    const char **end = lines;
    for (int pool = 0; pool < num_pools; pool++) {
        const addresses first_lines = (long)pools[pool] + bundle->heads.start * head_bytes + steps;
        for (long key = first_key; key < end_key; key++) {
            addresses four_lines = first_lines + offsets[key];
            for (long line = 0; line < num_lines; line += 4) {
                *(addresses *)(end + line) = four_lines;
                four_lines += 4 * LINE;
            }
            end += num_lines;
        }
    }
    return (struct ahead){lines, end};
}
