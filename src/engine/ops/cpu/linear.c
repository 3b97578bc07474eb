// Divides a matrix product, or the two of an MLP, among the threads, in blocks that stay in the L2 cache.
#include <omp.h>
#include <stdlib.h>

#include "tile.h"

#define MAX_SLICE 2048  // inputs; a block of longer rows and their panel would not fit the cache
#define MIN_STRIP 64    // an MLP's inner columns that one task makes; they are whole blocks of the next matrix
#define MAX_STRIP 128

struct product {
    struct matrix matrix;
    long num_rows, num_blocks, num_slices, slice_size, stride;
    long num_tasks;  // of a block of rows
    int is_one_row;
    float *x;  // the rows as the matrix takes them
};

// Each thread reads one run of weights, which keeps the prefetchers going. Then it helps its neighbour.
struct __attribute__((aligned(64))) run {
    long next, end;
};

struct task {
    long index, first_row, num_rows, visit;
    int is_last;  // of its run
};

static struct product plan(const struct matrix *matrix, long num_rows, int may_slice) {
    struct product product = {*matrix, num_rows};
    const long size = matrix->in_size;
    const int is_sliced = may_slice && num_rows > rows_in_block(matrix, size) && !multiplies_bytes(matrix) && matrix->storage != FP8;
    const long num_slices = is_sliced ? (size + MAX_SLICE - 1) / MAX_SLICE : 1;
    product.slice_size = num_slices > 1 ? ((size + num_slices - 1) / num_slices + 63) & -64 : size;
    product.num_slices = (size + product.slice_size - 1) / product.slice_size;
    const long block_rows = rows_in_block(matrix, product.slice_size);
    product.num_blocks = (num_rows + block_rows - 1) / block_rows;
    // With as many blocks for each thread, a thread multiplies the rows that it has just written.
    const long num_threads = omp_get_max_threads();
    if (num_rows >= MIN_BLOCK_ROWS * num_threads) product.num_blocks = (product.num_blocks + num_threads - 1) / num_threads * num_threads;
    product.stride = spread_stride(matrix->rounds_rows ? size / 2 : size);
    product.is_one_row = num_rows == 1 && has_row_kernel(matrix);
    // One row's tasks have several panels each, which are `num_tasks` apart. So a thread that goes from task to task
    // reads several unbroken streams.
    const long unit = ROW_PANELS * num_threads;
    product.num_tasks = product.is_one_row ? (num_panels(matrix) + unit - 1) / unit * num_threads : num_panels(matrix);
    return product;
}

static float *new_rows(long num_rows, long stride) { return aligned_alloc(64, (4 * (num_rows + SPARE_ROWS) * stride + 63) & -64); }

static void round_row(const struct product *product, const float *x, long row) {
    const long size = product->matrix.in_size;
    round_inputs(&product->matrix, product->x + row * product->stride, x + row * size, 0, size);
}

// Give `product` the rows `x`. Return whether `round_rows` has yet to round them.
static int take_rows(struct product *product, const float *x) {
    const long size = product->matrix.in_size;
    const int are_crowded = product->num_rows > 6 && size % 256 == 0;  // in a few of the L1 cache's sets
    if (!product->matrix.rounds_rows && !are_crowded) {
        product->x = (float *)x;
        product->stride = size;
        return 0;
    }
    product->x = new_rows(product->num_rows, product->stride);
    if (product->num_rows * size > WORTH_THREADS) return 1;
    for (long row = 0; row < product->num_rows; row++) round_row(product, x, row);
    return 0;
}

static void round_rows(const struct product *product, const float *x) {
#pragma omp for
    for (long row = 0; row < product->num_rows; row++) round_row(product, x, row);
}

// Fill `count` sets of `num_runs` runs. Each set divides `num_tasks`.
static void deal(struct run *runs, long count, long num_runs, long num_tasks) {
    for (long at = 0; at < count * num_runs; at++)
        runs[at] = (struct run){at % num_runs * num_tasks / num_runs, (at % num_runs + 1) * num_tasks / num_runs};
}

// Count the runs that a thread takes from: its own and its neighbour's, or all if some runs have no thread.
static long num_visits(long num_runs) { return omp_get_num_threads() < num_runs || num_runs < 2 ? num_runs : 2; }

// Move `task` on to this thread's next, if there is one. Each block of rows has `count` tasks.
static int next_task(struct task *task, struct run *runs, long num_runs, const struct product *product, long count) {
    for (; task->visit < num_visits(num_runs); task->visit++) {
        struct run *run = runs + (omp_get_thread_num() + task->visit) % num_runs;
        const long at = __atomic_fetch_add(&run->next, 1, __ATOMIC_RELAXED), block = at / count;
        if (at >= run->end) continue;
        const long num_units = (product->num_rows + ROW_UNIT - 1) / ROW_UNIT, end = (block + 1) * num_units / product->num_blocks * ROW_UNIT;
        task->index = at % count, task->is_last = at + 1 == run->end;
        task->first_row = block * num_units / product->num_blocks * ROW_UNIT;
        task->num_rows = (end < product->num_rows ? end : product->num_rows) - task->first_row;
        return 1;
    }
    return 0;
}

// A thread claims half of what is left of a run at once, since each claim stalls its prefetches.
static void multiply_one_row(const struct product *product, float *output, struct run *runs, long num_runs) {
    const long count = product->num_tasks;
    const long last = num_panels(&product->matrix) - 1;
    for (long visit = 0; visit < num_visits(num_runs); visit++) {
        struct run *run = runs + (omp_get_thread_num() + visit) % num_runs;
        for (long left; (left = run->end - __atomic_load_n(&run->next, __ATOMIC_RELAXED)) > 0;) {
            const long share = (left + 1) / 2;
            const long first = __atomic_fetch_add(&run->next, share, __ATOMIC_RELAXED);
            for (long index = first; index < first + share && index < run->end && index <= last; index++)
                multiply_row(&product->matrix, index, count, output, product->x);
        }
    }
}

// All the threads of a parallel region call this. `runs` has a set for each slice.
static void multiply(const struct product *product, float *output, struct run *runs, long num_runs) {
    const struct matrix *matrix = &product->matrix;
    const long count = product->num_tasks;
    if (product->is_one_row) return multiply_one_row(product, output, runs, num_runs);
    for (long first = 0; first < matrix->in_size; first += product->slice_size, runs += num_runs) {
        if (first) {
#pragma omp barrier
        }
        const long size = matrix->in_size - first < product->slice_size ? matrix->in_size - first : product->slice_size;
        for (struct task task = {0}; next_task(&task, runs, num_runs, product, count);) {
            const struct operands operands = {output + task.first_row * matrix->out_size + task.index * PANEL,
                                              product->x + task.first_row * product->stride,
                                              matrix->out_size, product->stride, task.num_rows, first, size};
            multiply_panel(matrix, task.index, (task.index + !task.is_last) % count, operands);
        }
    }
}

// output = x @ matrix + bias
void linear(long num_rows, float *output, const float *x, const struct matrix *matrix) {
    if (!num_rows) return;
    struct product product = plan(matrix, num_rows, 1);
    const long num_runs = omp_get_max_threads(), is_unrounded = take_rows(&product, x);
    struct run runs[product.num_slices * num_runs];
    deal(runs, product.num_slices, num_runs, product.num_blocks * product.num_tasks);
#pragma omp parallel
    {
        if (is_unrounded) round_rows(&product, x);
        multiply(&product, output, runs, num_runs);
    }
    if (product.x != x) free(product.x);
}

// An MLP's activation. If it has a rest, that follows the activated values and multiplies them.
struct gate {
    enum form form;
    int has_rest;
    float linear, cubic;
};

static void apply_gate(float *values, long count, struct gate gate) {
    activate_values(values, count, gate.form, gate.linear, gate.cubic);
    for (long i = 0; gate.has_rest && i < count; i++) values[i] *= values[count + i];
}

// Count the columns of a strip, for an MLP whose last matrix is `down`.
int strip_size(const struct matrix *down) {
    return multiplies_bytes(down) && block_size(down) > MIN_STRIP ? MAX_STRIP : MIN_STRIP;
}

// Make one strip of `down`'s rows. `sums` is scratch for the gate's results, and then the rest's: [rows, 2, strip].
// The rest is the second half of `up`, or the matrix `rest`.
static void make_strip(const struct product *up, const struct matrix *rest, const struct product *down, struct task task,
                       float *sums, struct gate gate) {
    const long strip = strip_size(&down->matrix);
    const long half = down->matrix.in_size / PANEL;
    const long width = strip / PANEL;
    const long first = task.index * width;
    const long count = width << gate.has_rest;
    const struct matrix *matrices[] = {&up->matrix, rest ? rest : &up->matrix};
    long panels[2 * MAX_STRIP / PANEL + 1];
    for (long at = 0; at < count; at++) panels[at] = (rest ? 0 : at / width * half) + first + at % width;
    panels[count] = task.is_last ? panels[count - 1] : (first + width) % half;  // only to prefetch
    for (long at = 0; at < count; at++) {
        const struct operands operands = {sums + at * PANEL, up->x + task.first_row * up->stride,
                                          2 * strip, up->stride, task.num_rows, 0, up->matrix.in_size};
        // A panel prefetches only from its own matrix.
        const long next = rest && at == width - 1 ? panels[count] : panels[at + 1];
        multiply_panel(matrices[at / width], panels[at], next, operands);
    }
    for (long row = task.first_row; row < task.first_row + task.num_rows; row++, sums += 2 * strip) {
        apply_gate(sums, strip, gate);
        round_inputs(&down->matrix, down->x + row * down->stride, sums, task.index * strip, strip);
    }
}

// One row is not made in strips, which would break the streams of weights. Each thread activates all of it for itself.
static void mlp_of_one_row(float *output, const struct product *up, const struct matrix *rest_matrix, struct product down, struct gate gate) {
    const long num_runs = omp_get_max_threads();
    const long width = down.matrix.in_size;
    struct product rest = *up;
    if (rest_matrix) rest.matrix = *rest_matrix;
    struct run runs[3 * num_runs];
    deal(runs, 2, num_runs, up->num_tasks);
    deal(runs + 2 * num_runs, 1, num_runs, down.num_tasks);
    float *wide = aligned_alloc(64, 4 * 2 * width);
#pragma omp parallel firstprivate(down)
    {
        multiply(up, wide, runs, num_runs);
        if (rest_matrix) multiply(&rest, wide + width, runs + num_runs, num_runs);
        float *own = aligned_alloc(64, 4 * 3 * width);
        down.x = own + 2 * width;
#pragma omp barrier
        memcpy(own, wide, 4 * width << gate.has_rest);
        apply_gate(own, width, gate);
        round_row(&down, own, 0);
        multiply(&down, output, runs + 2 * num_runs, num_runs);
        free(own);
    }
    free(wide);
}

// `linear`, `activate` and `linear` in one, so that the wide rows reach memory only once, rounded.
// The inner size is a multiple of MIN_STRIP. `rest_matrix`, if any, has the form of `up_matrix`, which is then only the gate.
void mlp(long num_rows, float *output, const float *x, const struct matrix *up_matrix, const struct matrix *rest_matrix,
         const struct matrix *down_matrix, enum form form, int gated, float linear, float cubic) {
    if (!num_rows) return;
    struct product up = plan(up_matrix, num_rows, 0), down = plan(down_matrix, num_rows, 1);
    const long num_runs = omp_get_max_threads(), is_unrounded = take_rows(&up, x);
    const long num_strips = down_matrix->in_size / strip_size(down_matrix);
    const struct gate gate = {form, gated, linear, cubic};
    if (up.is_one_row && down.is_one_row) {
        if (is_unrounded) round_row(&up, x, 0);
        mlp_of_one_row(output, &up, rest_matrix, down, gate);
        if (up.x != x) free(up.x);
        return;
    }
    struct run runs[(1 + down.num_slices) * num_runs];
    deal(runs, 1, num_runs, up.num_blocks * num_strips);
    deal(runs + num_runs, down.num_slices, num_runs, down.num_blocks * down.num_tasks);
    down.x = new_rows(num_rows, down.stride);
#pragma omp parallel
    {
        if (is_unrounded) round_rows(&up, x);
        float *sums = aligned_alloc(64, 4 * 2 * MAX_STRIP * (num_rows / up.num_blocks + 2 * ROW_UNIT));
        for (struct task task = {0}; next_task(&task, runs, num_runs, &up, num_strips);)
            make_strip(&up, rest_matrix, &down, task, sums, gate);
        free(sums);
#pragma omp barrier
        multiply(&down, output, runs + num_runs, num_runs);
    }
    free(down.x);
    if (up.x != x) free(up.x);
}
