// Matrix products with packed weights.
#include "panel.h"

int panel_width(void) { return PANEL; }

int reads_float16(void) {
#ifdef __F16C__
    return 1;
#else
    return 0;
#endif
}

// output = x @ weights + bias.
// `weights` is [panels, in_size, PANEL] and `bias` is [panels * PANEL] or null. `in_size` is even.
void linear(long num_rows, float *output, const float *x, const char *weights, const float *bias, long in_size,
            long out_size, enum storage storage) {
    const long num_panels = (out_size + PANEL - 1) / PANEL, num_tiles = (num_rows + TILE_ROWS - 1) / TILE_ROWS;
    const long num_blocks = (num_tiles + tiles_in_block(in_size) - 1) / tiles_in_block(in_size);

#pragma omp parallel for collapse(2) schedule(guided, 4)
    for (long block = 0; block < num_blocks; block++) {
        for (long panel = 0; panel < num_panels; panel++) {
            const long row = block * num_tiles / num_blocks * TILE_ROWS, column = panel * PANEL;
            const long end = (block + 1) * num_tiles / num_blocks * TILE_ROWS;
            struct tile tile = {
                .output = output + row * out_size + column,
                .x = x + row * in_size,
                .bias = bias ? bias + column : 0,
                .weights = weights + panel * panel_bytes(in_size, storage),
                .ahead = weights + (panel + 1) * panel_bytes(in_size, storage),
                .in_size = in_size,
                .x_stride = in_size,
                .out_size = out_size,
                .num_columns = out_size - column,
            };
            multiply_panel(tile, (end < num_rows ? end : num_rows) - row, storage);
        }
    }
}
