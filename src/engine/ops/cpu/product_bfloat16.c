// A panel's product with rows that were rounded to bfloat16, by AVX512-BF16 or AMX. The sums are float32.
#include "tile.h"

#ifdef __AMX_BF16__
#include <sys/syscall.h>
#include <unistd.h>

static int has_amx;

// Linux lends a process the tile registers only if it asks (ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
__attribute__((constructor)) static void ask_for_amx(void) { has_amx = !syscall(SYS_arch_prctl, 0x1023, 18); }

// Multiply 16 or 32 rows. Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weights.
static void multiply_by_amx(const struct tile *tile, long num_rows) {
    static const struct {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t num_rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    floats sums[32][2] __attribute__((aligned(64)));
    __asm__ volatile("" : : "r"(&shapes) : "memory");  // GCC does not know which memory these instructions touch
    _tile_loadconfig(&shapes);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (long pair = 0; pair < tile->panel.in_size / 2; pair += 16) {
        const char *weights = tile->panel.weights + pair * 4 * PANEL;
        for (long at = 0; at < tile->ahead_step; at += 64) __builtin_prefetch(tile->ahead + pair / 16 * tile->ahead_step + at, 0, 2);
        _tile_loadd(4, tile->x + pair, 4 * tile->x_stride);
        _tile_loadd(6, weights, 4 * PANEL);
        _tile_loadd(7, weights + 64, 4 * PANEL);
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        if (num_rows == 16) continue;
        _tile_loadd(5, tile->x + 16 * tile->x_stride + pair, 4 * tile->x_stride);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][1], sizeof sums[0]);
    _tile_stored(2, &sums[16][0], sizeof sums[0]);
    _tile_stored(3, &sums[16][1], sizeof sums[0]);
    __asm__ volatile("" : : "r"(sums) : "memory");
    for (int row = 0; row < num_rows; row++) store_row(tile, row, sums[row][0], sums[row][1]);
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
    tile.ahead_step = 16 * 4 * PANEL / ((num_rows + 31) / 32);
    for (long rows; has_amx && tile.panel.in_size % 32 == 0 && num_rows >= 16; num_rows -= rows) {
        multiply_by_amx(&tile, rows = num_rows < 32 ? 16 : 32);
        tile.output += rows * tile.panel.out_size, tile.x += rows * tile.x_stride;
        tile.ahead += tile.panel.in_size / 32 * tile.ahead_step;
    }
#endif
#ifdef __AVX512BF16__
    if (num_rows) FOR_EACH_TILE(multiply_tile, 2 * TILE_ROWS, tile.panel.in_size / 2, tile.panel.in_size / 2);
#endif
}
