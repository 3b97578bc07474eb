// Matrix products with packed weights.
#include <stdlib.h>

#include "matrix.h"

int panel_width(void) { return PANEL; }

// output = x @ matrix + bias
void linear(long num_rows, float *output, const float *x, const struct matrix *matrix) {
    const long in_size = matrix->in_size, count = num_panels(matrix), num_tiles = (num_rows + TILE_ROWS - 1) / TILE_ROWS;
    const long num_blocks = (num_tiles + tiles_in_block(in_size) - 1) / tiles_in_block(in_size);
    const long stride = rounds_rows(matrix) ? in_size / 2 : in_size;
    float *rounded = rounds_rows(matrix) ? malloc(4 * num_rows * stride) : NULL;
    if (rounded) {
#pragma omp parallel for if (num_rows > 4)
        for (long row = 0; row < num_rows; row++) round_row(matrix, rounded + row * stride, x + row * in_size);
        x = rounded;
    }
#pragma omp parallel for collapse(2) schedule(guided, 4)
    for (long block = 0; block < num_blocks; block++) {
        for (long panel = 0; panel < count; panel++) {
            const long row = block * num_tiles / num_blocks * TILE_ROWS;
            const long end = (block + 1) * num_tiles / num_blocks * TILE_ROWS;
            multiply_panel(matrix, panel, panel + 1, output + row * matrix->out_size, x + row * stride, stride,
                           (end < num_rows ? end : num_rows) - row);
        }
    }
    free(rounded);
}
