// A panel's product with rows that were rounded to bfloat16, by AVX512-BF16 or AMX. The sums are float32.
#include "tile.h"

#ifdef __AMX_BF16__
#include <sys/syscall.h>
#include <unistd.h>

int has_amx;

// Linux lends a process the tile registers only if it asks (ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
__attribute__((constructor)) static void ask_for_amx(void) { has_amx = !syscall(SYS_arch_prctl, 0x1023, 18); }

static void multiply_by_amx(struct tile tile, long num_rows) {
    const int is_plain = tile.num_columns >= PANEL && !tile.panel.bias;
    floats sums[32][2] __attribute__((aligned(64)));
    tile.ahead_step = (32 + (num_rows - 1) / 32) / ((num_rows + 31) / 32) * 64;
    shape_registers(64);
    for (; num_rows > 0; num_rows -= 32, tile.output += 32 * tile.panel.out_size, tile.x += 32 * tile.x_stride) {
        clear_sums();
        for (long pair = 0; pair < tile.panel.in_size / 2; pair += 16) {
            fetch_ahead(&tile);
            ADD_STEP(_tile_dpbf16ps, tile.x + pair, 4 * tile.x_stride, tile.panel.weights + pair * 4 * PANEL, num_rows > 16);
        }
        if (is_plain && num_rows >= 32) {
            store_sums(tile.output, 4 * tile.panel.out_size, 1);
            continue;
        }
        store_sums(sums, sizeof sums[0], num_rows > 16);
        for (int row = 0; row < 32 && row < num_rows; row++) store_row(&tile, row, sums[row][0], sums[row][1]);
    }
}
#endif

#ifdef __AVX512BF16__
INLINE void multiply_tile(const struct tile *tile, int num_rows, long num_pairs) {
    const words *weights = (const words *)tile->panel.weights;
    const char *ahead = tile->ahead;
    floats sums[2 * TILE_ROWS][2] = {0};
    for (long pair = 0; pair < num_pairs; pair++, weights += 2, ahead += tile->ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        if (num_rows <= TILE_ROWS) __builtin_prefetch(ahead + 64, 0, 2);
#pragma GCC unroll 12
        for (int row = 0; row < num_rows; row++) {
            const word inputs = ((const word *)tile->x)[row * tile->x_stride + pair];
            sums[row][0] = add_pairs(sums[row][0], weights[0], inputs);
            sums[row][1] = add_pairs(sums[row][1], weights[1], inputs);
        }
    }
#pragma GCC unroll 12
    for (int row = 0; row < num_rows; row++) store_row(tile, row, sums[row][0], sums[row][1]);
}
#endif

void multiply_bfloat16(struct tile tile, long num_rows) {
#ifdef __AMX_BF16__
    if (has_amx && tile.panel.in_size % 32 == 0 && num_rows >= AMX_MIN_ROWS) return multiply_by_amx(tile, num_rows);
#endif
#ifdef __AVX512BF16__
    FOR_EACH_TILE(multiply_tile, 2 * TILE_ROWS, tile.panel.in_size / 2, tile.panel.in_size / 2);
#endif
}
