// Paged attention of a batch: divides its rows among the threads. tiled_attention.c computes them.
#include <omp.h>

#include "rows.h"

#define TASKS_TO_BALANCE 4  // for each thread

// The arguments of a call. `interface.py` describes most of them.
struct batch {
    long num_seqs;
    float *output;
    const float *queries;
    const int32_t *query_starts;
    const int32_t *key_starts, *key_ends;
    const int32_t *block_ids, *table_starts;
    long num_heads, num_kv_heads;
    long query_stride;
    const float *sinks;
    const float *bias_table;  // [num_heads, 2 * reach + 1]
    const int32_t *positions;
    float *log_sums;
    int are_whole;
    struct paged pool;
    struct scoring scoring;
};

static long rows_per_kv_head(const struct batch *batch, long seq) {
    const long num_tokens = batch->query_starts[seq + 1] - batch->query_starts[seq];
    return num_tokens * (batch->num_heads / batch->num_kv_heads);
}

INLINE struct row make_row(const struct batch *batch, long token, long head, long kv_head) {
    const long head_size = batch->pool.head_size;
    const long reach = batch->scoring.bias_reach;
    const long index = token * batch->num_heads + head;
    return (struct row){
        .query = batch->queries + token * batch->query_stride + head * head_size,
        .output = batch->output + index * head_size,
        .log_sum = batch->log_sums ? batch->log_sums + index : NULL,
        .sink = batch->sinks ? batch->sinks + head : NULL,
        .biases = batch->bias_table ? batch->bias_table + head * (2 * reach + 1) + reach : NULL,
        .position = batch->bias_table ? batch->positions[token] : 0,
        .kv_head = kv_head,
        .start = batch->key_starts[token],
        .end = batch->key_ends[token],
    };
}

// Attend a sequence's rows from `start` to `end`. They are counted by KV head, then by token, then by head.
static void attend_range(const struct batch *batch, long seq, long start, long end) {
    const int group_size = batch->num_heads / batch->num_kv_heads;
    const int head_rows = rows_per_kv_head(batch, seq);
    struct paged kv = batch->pool;
    kv.table = batch->block_ids + batch->table_starts[seq];
    kv.first_key = batch->are_whole ? batch->key_starts[batch->query_starts[seq]] : 0;
    struct row rows[MAX_ROWS];
    for (; start < end; start += MAX_ROWS) {
        const long num_rows = least(end - start, MAX_ROWS);
        for (int row = 0; row < num_rows; row++) {
            const int kv_head = (int)(start + row) / head_rows;
            const int within = (int)(start + row) % head_rows;
            const long token = batch->query_starts[seq] + within / group_size;
            rows[row] = make_row(batch, token, kv_head * group_size + within % group_size, kv_head);
        }
        attend_rows(rows, num_rows, &kv, &batch->scoring);
    }
}

// Return the number of tasks that a sequence is divided into.
static long count_tasks(const struct batch *batch, long seq, long num_threads) {
    const long head_rows = rows_per_kv_head(batch, seq);
    const long num_kv_heads = batch->num_kv_heads;
    if (head_rows > MAX_ROWS / 2) return num_kv_heads * divide_up(head_rows, MAX_ROWS);
    // A sequence's KV heads lie side by side, so a thread takes as many of them as keeps the others busy.
    if (batch->num_seqs >= TASKS_TO_BALANCE * num_threads && num_kv_heads * head_rows <= MAX_ROWS) return 1;
    if (batch->num_seqs == 1 || num_kv_heads % num_threads == 0) return least(num_threads, num_kv_heads * head_rows);
    return num_kv_heads;
}

static void run_task(const struct batch *batch, long seq, long task, long num_tasks) {
    const long head_rows = rows_per_kv_head(batch, seq);
    if (head_rows <= MAX_ROWS / 2) {
        const long num_rows = batch->num_kv_heads * head_rows;
        return attend_range(batch, seq, num_rows * task / num_tasks, num_rows * (task + 1) / num_tasks);
    }
    // A prompt's last rows see the most keys. They go first, so that the threads finish together.
    const long head_tasks = num_tasks / batch->num_kv_heads;
    const long head_start = task / head_tasks * head_rows;
    const long start = (head_tasks - 1 - task % head_tasks) * MAX_ROWS;
    attend_range(batch, seq, head_start + start, head_start + least(start + MAX_ROWS, head_rows));
}

static void attend_batch(const struct batch *batch) {
    if (!batch->num_seqs) return;
    long num_taken = 0;  // beyond each thread's first task
#pragma omp parallel
    {
        const long num_threads = omp_get_num_threads();
        long task = omp_get_thread_num();
        long first_task = 0;
        for (long seq = 0; seq < batch->num_seqs; seq++) {
            const long num_tasks = count_tasks(batch, seq, num_threads);
            while (task < first_task + num_tasks) {
                run_task(batch, seq, task - first_task, num_tasks);
                task = num_threads + __atomic_fetch_add(&num_taken, 1, __ATOMIC_RELAXED);
            }
            first_task += num_tasks;
        }
    }
}

// `query_starts` and `table_starts` begin at the first of the `num_seqs` sequences. The strides are from one token to
// the next. `log_sums` may be null. Otherwise it gets the logarithm of each softmax's denominator.
void attend_prompts(long num_seqs, float *output, const float *queries, const void *keys, const void *values,
                    const int32_t *key_starts, const int32_t *key_ends, const int32_t *block_ids,
                    const int32_t *table_starts, long num_heads, long num_kv_heads, long head_size,
                    long block_size, float scale, float soft_cap, const float *sinks, enum storage storage,
                    const float *bias_table, const int32_t *positions, long bias_reach,
                    const int32_t *query_starts, long query_stride, long kv_stride, float *log_sums, int are_whole) {
    const struct batch batch = {
        .num_seqs = num_seqs,
        .output = output,
        .queries = queries,
        .query_starts = query_starts,
        .key_starts = key_starts,
        .key_ends = key_ends,
        .block_ids = block_ids,
        .table_starts = table_starts,
        .num_heads = num_heads,
        .num_kv_heads = num_kv_heads,
        .query_stride = query_stride,
        .sinks = sinks,
        .bias_table = bias_table,
        .positions = positions,
        .log_sums = log_sums,
        .are_whole = are_whole,
        .pool = {.keys = keys, .values = values, .block_size = block_size, .slot_size = kv_stride,
                 .head_size = head_size, .storage = storage},
        .scoring = {.scale = scale, .soft_cap = soft_cap, .bias_reach = bias_reach},
    };
    attend_batch(&batch);
}

// The same for sequences that have one query each, and whose queries and pool are contiguous.
void attend_decodes(long num_seqs, float *output, const float *queries, const void *keys, const void *values,
                    const int32_t *key_starts, const int32_t *key_ends, const int32_t *block_ids,
                    const int32_t *table_starts, long num_heads, long num_kv_heads, long head_size,
                    long block_size, float scale, float soft_cap, const float *sinks, enum storage storage,
                    const float *bias_table, const int32_t *positions, long bias_reach) {
    // Neighbours with one block table are a token and its proposals. As one sequence, they read their keys only once.
    int32_t query_starts[num_seqs + 1], joined_tables[num_seqs + 1];
    long num_joined = 0;
    for (long seq = 0; seq < num_seqs; seq++) {
        if (seq && table_starts[seq] == table_starts[seq - 1]) continue;
        query_starts[num_joined] = seq;
        joined_tables[num_joined++] = table_starts[seq];
    }
    query_starts[num_joined] = num_seqs;
    attend_prompts(num_joined, output, queries, keys, values, key_starts, key_ends, block_ids, joined_tables, num_heads,
                   num_kv_heads, head_size, block_size, scale, soft_cap, sinks, storage, bias_table, positions, bias_reach,
                   query_starts, num_heads * head_size, num_kv_heads * head_size, NULL, 0);
}
