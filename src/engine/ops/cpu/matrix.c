// Reads a packed matrix: a panel's product, by the kernel for its storage, and the rows of a table.
#include "codes.h"

int panel_width(void) { return PANEL; }
int reads_float16(void) { return READS_FLOAT16; }
int has_vnni(void) { return HAS_VNNI; }
int multiplies_bfloat16(void) { return MULTIPLIES_BFLOAT16; }

void round_inputs(const struct matrix *matrix, float *rounded, const float *inputs, long start, long count) {
    if (multiplies_bytes(matrix)) return round_to_bytes(matrix, rounded, inputs, start, count);
    store_floats(rounded, start, inputs, count, matrix->rounds_rows ? BFLOAT16 : FLOAT32);
}

// Make `own` the `matrix` with its arrays moved on to this `panel`. It is written in place, because copying a structure
// that has just been written would wait for all earlier loads of weights.
INLINE void point_at_panel(struct matrix *own, const struct matrix *matrix, long panel) {
    *own = *matrix;
    const long inputs_before = panel * PANEL * matrix->in_size;
    own->weights = matrix->weights + inputs_before * bits_of(matrix->storage) / 8;
    if (matrix->row_scales) own->row_scales = matrix->row_scales + panel * PANEL;
    if (matrix->bias) own->bias = matrix->bias + panel * PANEL;
    if (!matrix->scales) return;
    const long groups_before = inputs_before >> __builtin_ctzl(matrix->group_size);
    const long scale_bytes = groups_before * bits_of(matrix->scale_storage) / 8;
    own->scales = matrix->scales + scale_bytes;
    if (matrix->offsets) own->offsets = matrix->offsets + scale_bytes;
    if (matrix->zeros) own->zeros = matrix->zeros + groups_before;
    if (!matrix->super_scales) return;
    const long super_bytes = (inputs_before >> __builtin_ctzl(matrix->super_size)) * bits_of(matrix->super_storage) / 8;
    own->super_scales = matrix->super_scales + super_bytes;
    if (matrix->super_offsets) own->super_offsets = matrix->super_offsets + super_bytes;
}

INLINE struct tile tile_of(const struct matrix *matrix, long panel, long next, struct operands operands) {
    const long input_bytes = PANEL * bits_of(matrix->storage) / 8;
    const long first = operands.first_input;
    struct tile tile = {
        .output = operands.output,
        .x = operands.x + (matrix->rounds_rows ? first / 2 : first),
        .next = matrix->weights + (next * matrix->in_size + first) * input_bytes,
        .stream_bytes = operands.num_inputs * input_bytes / NUM_STREAMS,
        .output_stride = operands.output_stride,
        .x_stride = operands.x_stride,
        .num_columns = matrix->out_size - panel % num_panels(matrix) * PANEL,
        .continues = first > 0,
    };
    point_at_panel(&tile.panel, matrix, panel);
    // Only dense matrices are sliced. The last slice adds the bias.
    tile.panel.in_size = operands.num_inputs;
    tile.panel.weights += first * input_bytes;
    if (first + operands.num_inputs < matrix->in_size) tile.panel.bias = NULL;
    return tile;
}

// FP8 has none, since its arithmetic is the limit.
int has_row_kernel(const struct matrix *matrix) { return matrix->storage != FP8 && !is_for_amx(matrix); }

void multiply_row(const struct matrix *matrix, long first, long distance, float *output, const float *x) {
    struct tile tiles[ROW_PANELS];
    long count = 0;
    for (long panel = first; panel < num_panels(matrix); panel += distance) {
        struct tile *tile = tiles + count++;  // one row's kernels read only these fields
        point_at_panel(&tile->panel, matrix, panel);
        tile->output = output + panel * PANEL;
        tile->x = x;
        tile->output_stride = 0;
        tile->num_columns = matrix->out_size - panel * PANEL;
    }
    (multiplies_bytes(matrix) ? multiply_row_bytes : matrix->rounds_rows ? multiply_row_bfloat16 : multiply_row_floats)(tiles, count);
}

void multiply_panel(const struct matrix *matrix, long panel, long next, struct operands operands) {
    struct tile tile = tile_of(matrix, panel, next, operands);
    // A few rows pass over a panel just once, so it need not wait in the cache. One unbroken stream is read much faster.
    if (NUM_STREAMS == 1 && operands.num_rows <= FEW_ROWS) tile.next = tile.panel.weights + FEW_ROWS_LEAD;
    (multiplies_bytes(matrix) ? multiply_bytes : matrix->rounds_rows ? multiply_bfloat16 : multiply_floats)(tile, operands.num_rows);
}

// Read the codes of one `column` of a `panel`, less the usual zero point.
static void read_codes(float *values, const struct matrix *panel, long column) {
    for (long chunk = 0; chunk < panel->in_size / CHUNK; chunk++) {
        words vectors[CHUNK_VECTORS];
        unpack_chunks(vectors, panel, chunk, 1, NULL);
        const uint8_t *bytes = (const uint8_t *)vectors + 4 * column;
        for (int i = 0; i < CHUNK; i++) values[chunk * CHUNK + i] = bytes[i / 4 * 4 * PANEL + i % 4] - panel->usual_zero;
    }
}

static void read_floats(float *values, const struct matrix *panel, long column) {
    const long in_word = panel->storage == BFLOAT16 ? 2 : 1;
    for (long input = 0; input < panel->in_size; input++) {
        const long at = (input & -in_word) * PANEL + column * in_word + (input & (in_word - 1));
        values[input] = load_float(panel->weights, at, panel->storage);
    }
}

// Copy the rows `ids` of a matrix as float32: embeddings, which may be a tied head too.
void look_up(long num_rows, float *output, const int32_t *ids, const struct matrix *matrix) {
    const long size = matrix->in_size;
#pragma omp parallel for if (num_rows > 4)
    for (long row = 0; row < num_rows; row++) {
        const long id = ids[row] < 0 ? 0 : ids[row] < matrix->out_size ? ids[row] : matrix->out_size - 1;
        struct matrix panel;
        point_at_panel(&panel, matrix, id / PANEL);
        const long column = id % PANEL;
        float *values = output + row * size;
        (multiplies_bytes(matrix) ? read_codes : read_floats)(values, &panel, column);
        for (long start = 0; panel.scales && start < size; start += CHUNK) {
            const struct group group = group_at(&panel, start);
            const float scale = group.scales[column / LANES][column % LANES];
            const float offset = group.offsets[column / LANES][column % LANES];
            for (long i = start; i < start + CHUNK; i++) values[i] = values[i] * scale - offset;
        }
        if (panel.is_rotated) rotate(values, values, size);
        for (long i = 0; panel.row_scales && i < size; i++) values[i] *= panel.row_scales[column];
    }
}
