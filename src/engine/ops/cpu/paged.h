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

