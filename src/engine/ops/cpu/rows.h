// Attention's unit of work: rows of one sequence. A row is one head of one token.
#include "storage.h"

#define MAX_ROWS 192  // that share each tile read from the pool

// The keys and the values of one sequence, located in the KV pool. Sizes count elements.
struct paged {
    const void *keys, *values;  // the whole pool's
    const int32_t *table;
    long block_size, slot_size, head_size;
    long first_key;        // the index of the sequence's first key, from which tiles are counted
    enum storage storage;  // float32, bfloat16 or FP8
};

// How the product of a query and a key becomes a score.
struct scoring {
    float scale;
    float soft_cap;   // 0 if there is none
    long bias_reach;  // a greater distance has the bias of this one
};

struct row {
    const float *query;
    float *output;
    float *log_sum;       // if not null, it gets the logarithm of the softmax's denominator
    const float *sink;    // may be null
    const float *biases;  // by a key's distance after `position`, which may be negative; null if there are none
    long position;
    long kv_head;
    long start, end;  // of the keys that it sees
};

// Attend up to MAX_ROWS rows, which are in the order of their KV heads. No row's bits depend on the others.
void attend_rows(const struct row *rows, long num_rows, const struct paged *kv, const struct scoring *scoring);

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long greatest(long a, long b) { return a > b ? a : b; }
INLINE long divide_up(long count, long unit) { return (count + unit - 1) / unit; }
