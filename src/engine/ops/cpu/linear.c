// Matrix products with packed weights.
#include <omp.h>
#include <stdlib.h>

#include "tile.h"

// From Zen 4 on, the processor's own prefetcher streams weights faster than ours, if there is little arithmetic.
#define PREFETCHES_BY_ITSELF (LANES == 16 && IS_AMD)
#ifdef __SSE4A__
#define IS_AMD 1
#else
#define IS_AMD 0
#endif

int panel_width(void) { return PANEL; }
int reads_float16(void) { return READS_FLOAT16; }
int multiplies_bfloat16(void) { return MULTIPLIES_BFLOAT16; }

void round_row(const struct matrix *matrix, float *rounded, const float *row) {
    if (matrix->storage >= INT8 && !matrix->widens) return round_to_bytes(matrix, rounded, row);
    store_floats(rounded, 0, row, matrix->in_size, BFLOAT16);
}

void multiply_panel(const struct matrix *matrix, long panel, long next, float *output, const float *x, long x_stride,
                    long num_rows) {
    const long bytes = matrix->in_size * PANEL * bits_of(matrix->storage) / 8, column = panel % num_panels(matrix) * PANEL;
    const long num_scales = matrix->in_size / matrix->group_size * PANEL;
    struct tile tile = {*matrix, output + column, x, matrix->weights + next * bytes, x_stride, 0, matrix->out_size - column};
    tile.panel.weights += panel * bytes;
    if (matrix->scales) tile.panel.scales += panel * num_scales * bits_of(matrix->scale_storage) / 8;
    if (matrix->zeros) tile.panel.zeros += panel * num_scales;
    if (matrix->row_scales) tile.panel.row_scales += panel * PANEL;
    if (matrix->bias) tile.panel.bias += panel * PANEL;
    (matrix->storage >= INT8 && !matrix->widens ? multiply_bytes : matrix->rounds_rows ? multiply_bfloat16 : multiply_floats)(tile, num_rows);
}

// output = x @ matrix + bias
void linear(long num_rows, float *output, const float *x, const struct matrix *matrix) {
#ifdef __AMX_BF16__
    // With many rows, scaling each block's sums would cost more than AMX gains by bytes.
    struct matrix own = *matrix;
    own.widens = has_amx && num_rows >= 96 && own.storage == INT8 && !own.scales && own.in_size % 32 == 0;
    matrix = &own;
#endif
    const long in_size = matrix->in_size, count = num_panels(matrix), num_units = (num_rows + ROW_UNIT - 1) / ROW_UNIT;
    const long num_blocks = (num_rows + rows_in_block(matrix) - 1) / rows_in_block(matrix);
    // An odd number of cache lines, so that a tile's rows do not compete for the same sets.
    const long stride = matrix->rounds_rows ? (((in_size / 2 + 15) / 16) | 1) * 16 : in_size;
    float *rounded = matrix->rounds_rows ? aligned_alloc(64, 4 * (num_rows + SPARE_ROWS) * stride) : NULL;
    const int is_rounded_alone = num_rows * in_size <= WORTH_THREADS;
    for (long row = 0; rounded && is_rounded_alone && row < num_rows; row++) round_row(matrix, rounded + row * stride, x + row * in_size);
    // Each thread reads one run of weights, which keeps the prefetchers going. Then it helps its neighbour.
    const long num_tasks = num_blocks * count, num_runs = omp_get_max_threads();
    struct __attribute__((aligned(64))) { long next, end; } runs[num_runs];
    for (long at = 0; at < num_runs; at++) runs[at].next = at * num_tasks / num_runs, runs[at].end = (at + 1) * num_tasks / num_runs;
    const int looks_ahead = !(PREFETCHES_BY_ITSELF && num_rows <= 2 && bits_of(matrix->storage) >= 8);
#pragma omp parallel
    {
        if (rounded && !is_rounded_alone) {
#pragma omp for
            for (long row = 0; row < num_rows; row++) round_row(matrix, rounded + row * stride, x + row * in_size);
        }
        const long first = omp_get_thread_num(), num_visits = omp_get_num_threads() < num_runs || num_runs < 2 ? num_runs : 2;
        for (long visit = 0; visit < num_visits; visit++) {
            __auto_type run = runs + (first + visit) % num_runs;
            for (long task; (task = __atomic_fetch_add(&run->next, 1, __ATOMIC_RELAXED)) < run->end;) {
                const long block = task / count, row = block * num_units / num_blocks * ROW_UNIT;
                const long end = (block + 1) * num_units / num_blocks * ROW_UNIT, next = task + (looks_ahead && task + 1 < run->end);
                multiply_panel(matrix, task % count, next % count, output + row * matrix->out_size,
                               (rounded ? rounded : x) + row * stride, stride, (end < num_rows ? end : num_rows) - row);
            }
        }
    }
    free(rounded);
}

// Copy the rows `ids` of a matrix that is dense, or int8 with a scale for each row: a tied head's embeddings.
void look_up(long num_rows, float *output, const int32_t *ids, const struct matrix *matrix) {
    const long size = matrix->in_size, in_word = matrix->storage == BFLOAT16 ? 2 : matrix->storage == INT8 ? 4 : 1;
#pragma omp parallel for if (num_rows > 4)
    for (long row = 0; row < num_rows; row++) {
        const long id = ids[row], first = id / PANEL * PANEL * size + id % PANEL * in_word;
        for (long input = 0; input < size; input++) {
            const long at = first + (input & -in_word) * PANEL + (input & (in_word - 1));
            output[row * size + input] = matrix->storage == INT8
                                             ? ((uint8_t)matrix->weights[at] - 128) * matrix->row_scales[id]
                                             : load_float(matrix->weights, at, matrix->storage);
        }
    }
}
