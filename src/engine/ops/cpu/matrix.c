// Reads a packed matrix: a panel's product, by the kernel for its storage, and the rows of a table.
#include "tile.h"

int panel_width(void) { return PANEL; }
int reads_float16(void) { return READS_FLOAT16; }
int multiplies_bfloat16(void) { return MULTIPLIES_BFLOAT16; }

void round_inputs(const struct matrix *matrix, float *rounded, const float *inputs, long start, long count) {
    if (multiplies_bytes(matrix)) return round_to_bytes(matrix, rounded, inputs, start, count);
    store_floats(rounded, start, inputs, count, matrix->rounds_rows ? BFLOAT16 : FLOAT32);
}

INLINE struct tile tile_of(const struct matrix *matrix, long panel, long next, struct operands operands) {
    const long input_bytes = PANEL * bits_of(matrix->storage) / 8, first = operands.first_input;
    const long num_scales = matrix->in_size / matrix->group_size * PANEL;
    struct tile tile = {
        .panel = *matrix,
        .output = operands.output,
        .x = operands.x + (matrix->rounds_rows ? first / 2 : first),
        .next = matrix->weights + (next * matrix->in_size + first) * input_bytes,
        .stream_bytes = operands.num_inputs * input_bytes / NUM_STREAMS,
        .output_stride = operands.output_stride,
        .x_stride = operands.x_stride,
        .num_columns = matrix->out_size - panel % num_panels(matrix) * PANEL,
        .adds = first > 0,
    };
    tile.panel.in_size = operands.num_inputs;
    tile.panel.weights += (panel * matrix->in_size + first) * input_bytes;
    if (matrix->scales) tile.panel.scales += panel * num_scales * bits_of(matrix->scale_storage) / 8;
    if (matrix->zeros) tile.panel.zeros += panel * num_scales;
    if (matrix->row_scales) tile.panel.row_scales += panel * PANEL;
    if (matrix->bias) tile.panel.bias = first ? NULL : matrix->bias + panel * PANEL;
    return tile;
}

void multiply_row(const struct matrix *matrix, const long *panels, long count, float *output, const float *x) {
    struct tile tiles[ROW_PANELS];
    for (long at = 0; at < count; at++)
        tiles[at] = tile_of(matrix, panels[at], panels[at], (struct operands){output + at * PANEL, x, 0, 0, 1, 0, matrix->in_size});
    (multiplies_bytes(matrix) ? multiply_row_bytes : matrix->rounds_rows ? multiply_row_bfloat16 : multiply_row_floats)(tiles, count);
}

void multiply_panel(const struct matrix *matrix, long panel, long next, struct operands operands) {
    const struct tile tile = tile_of(matrix, panel, next, operands);
    (multiplies_bytes(matrix) ? multiply_bytes : matrix->rounds_rows ? multiply_bfloat16 : multiply_floats)(tile, operands.num_rows);
}

// Copy the rows `ids` of a matrix that is dense, or int8 with a scale for each row: a tied head's embeddings.
void look_up(long num_rows, float *output, const int32_t *ids, const struct matrix *matrix) {
    const long size = matrix->in_size, in_word = matrix->storage == BFLOAT16 ? 2 : matrix->storage == INT8 ? 4 : 1;
#pragma omp parallel for if (num_rows > 4)
    for (long row = 0; row < num_rows; row++) {
        const long id = ids[row] < 0 ? 0 : ids[row] < matrix->out_size ? ids[row] : matrix->out_size - 1;
        const long first = id / PANEL * PANEL * size + id % PANEL * in_word;
        for (long input = 0; input < size; input++) {
            const long at = first + (input & -in_word) * PANEL + (input & (in_word - 1));
            output[row * size + input] = matrix->storage == INT8
                                             ? ((uint8_t)matrix->weights[at] - 128) * matrix->row_scales[id]
                                             : load_float(matrix->weights, at, matrix->storage);
        }
    }
}
