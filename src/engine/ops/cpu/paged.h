// One KV head of one sequence, located in the KV pool.
#include <string.h>

#include "storage.h"

#define TILE_KEYS 32  // a tile's keys and values stay in the L1 cache for all the rows that see them

struct paged {
    const void *keys, *values;  // the whole pool's
    const int32_t *table;
    long block_size, slot_size, head_start;
    enum storage storage;  // float32, bfloat16 or FP8
};

// The relative bias of the query heads that share a KV head. Without a table, there is none.
struct bias {
    const float *table;  // [num_heads, 2 * reach + 1]
    long num_heads, reach;
};

INLINE struct bias bias_of_group(const float *table, long reach, long kv_head, long group_size) {
    return (struct bias){table ? table + kv_head * group_size * (2 * reach + 1) : NULL, group_size, reach};
}

// Return the bias of a key that lies `distance` after its query.
INLINE float bias_at(const struct bias *bias, long head, long distance) {
    const long reach = bias->reach, clamped = distance < -reach ? -reach : distance > reach ? reach : distance;
    return bias->table[head * (2 * reach + 1) + reach + clamped];
}

// Find the offsets of the keys from `first` on. Past `end`, repeat the last: an unwritten slot may hold NaN.
static void locate(const struct paged *kv, long first, long end, long offsets[TILE_KEYS]) {
    long block = first / kv->block_size, within = first % kv->block_size;
    for (long key = 0; key < TILE_KEYS; key++) {
        offsets[key] =
            first + key < end ? (kv->table[block] * kv->block_size + within) * kv->slot_size + kv->head_start
                              : offsets[key - 1];
        if (++within == kv->block_size) within = 0, block++;
    }
}

