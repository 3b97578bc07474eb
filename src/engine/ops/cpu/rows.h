// Attention in which a vector lane is one row: a head of a token. prompt_attention.c computes it.
#include "paged.h"

#define ROWS (2 * LANES)
#define SETS 4   // of ROWS, that share each tile read from the pool
#define ALIGNED __attribute__((aligned(64)))

typedef float __attribute__((may_alias)) number;
typedef number column[ROWS];  // a number for each row

struct rows {
    column top, total;
    int32_t starts[ROWS], ends[ROWS];
    column *queries, *sums;  // a column for each dimension
    long start, end;         // of the keys that any row sees
    long latest_start, earliest_end;  // of those that all rows see, and which so need no mask
    struct bias bias;
    long first_row;  // with a bias: the first row's position times the group's size, plus its head
};

// Attend `sets` to their ranges of keys. Afterwards a row's result is its sums over its total.
void attend_sets(struct rows sets[SETS], const struct paged *kv, long head_size, float scale, float soft_cap);
