// A panel's product with rows that were rounded to bfloat16, by AVX512-BF16 or AMX. The sums are float32.
#include "tile.h"

#ifdef __AMX_BF16__
#include <sys/syscall.h>
#include <unistd.h>

int has_amx;

// Linux lends a process the tile registers only if it asks (ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
__attribute__((constructor)) static void ask_for_amx(void) { has_amx = !syscall(SYS_arch_prctl, 0x1023, 18); }

// Have the tile registers go on from the sums in the output. `sums` is scratch.
static void load_first_sums(const struct tile *tile, floats sums[32][2], long num_rows) {
    for (int row = 0; row < 32; row++)
        for (int half = 0; half < 2; half++) sums[row][half] = row < num_rows ? first_sums(tile, row, half) : (floats){0};
    load_sums(sums, sizeof sums[0], num_rows > 16);
}

static void multiply_by_amx(struct tile tile, long num_rows) {
    const int is_plain = tile.num_columns >= PANEL && !tile.panel.bias;
    const long num_passes = (num_rows + 31) / 32;
    floats sums[32][2] __attribute__((aligned(64)));
    tile.ahead_step = (2 * bits_of(tile.panel.storage) + num_passes - 1) / num_passes * 64;
    shape_pass(64, num_rows < 32 ? num_rows : 32);
    for (; num_rows > 0; num_rows -= 32, tile.output += 32 * tile.output_stride, tile.x += 32 * tile.x_stride) {
        fetch_output(&tile, num_rows < 32 ? num_rows : 32);
        if (tile.continues) load_first_sums(&tile, sums, num_rows);
        else clear_sums();
        for (long pair = 0; pair < tile.panel.in_size / 2; pair += 16) {
            fetch_ahead(&tile);
            ADD_STEP(_tile_dpbf16ps, tile.x + pair, 4 * tile.x_stride, tile.panel.weights + pair * 4 * PANEL, num_rows > 16);
        }
        if (is_plain && num_rows >= 32) {
            store_sums(tile.output, 4 * tile.output_stride, 1);
            continue;
        }
        store_sums(sums, sizeof sums[0], num_rows > 16);
        for (int row = 0; row < 32 && row < num_rows; row++) store_row(&tile, row, sums[row][0], sums[row][1]);
    }
}
#endif

#ifdef __AVX512BF16__
INLINE void multiply_tile(int num_rows, const struct tile *tile, long num_pairs) {
    const words *weights = (const words *)tile->panel.weights;
    struct row_pointers rows = point_at_rows(tile->x, tile->x_stride);
    long ahead = tile->ahead;
    floats sums[TILE_ROWS][2];
    if (num_rows >= 6) fetch_output(tile, num_rows);
    UNROLLED for (int row = 0; row < num_rows; row++)
        UNROLLED for (int half = 0; half < 2; half++) sums[row][half] = first_sums(tile, row, half);

    for (const words *end = weights + 2 * num_pairs; weights < end; weights += 2) {
        fetch_lines(ahead_of(tile, ahead), 2 * sizeof(words));
        ahead += tile->ahead_step;
        if (num_rows >= 6) {  // from the L2 cache
            __builtin_prefetch(weights + 16);
            __builtin_prefetch(weights + 17);
        }
        UNROLLED for (int row = 0; row < num_rows; row++) {
            const word inputs = input_of(&rows, row, 0);
            sums[row][0] = add_pairs(sums[row][0], weights[0], inputs);
            sums[row][1] = add_pairs(sums[row][1], weights[1], inputs);
        }
        advance(&rows, 1);
    }
    UNROLLED for (int row = 0; row < num_rows; row++) store_row(tile, row, sums[row][0], sums[row][1]);
}
#endif

void multiply_bfloat16(struct tile tile, long num_rows) {
#ifdef __AMX_BF16__
    if (is_for_amx(&tile.panel)) return multiply_by_amx(tile, num_rows);
#endif
#ifdef __AVX512BF16__
    FOR_EACH_TILE(multiply_tile, TILE_ROWS, tile.panel.in_size / 2, tile.panel.in_size / 2);
#endif
}

void multiply_row_bfloat16(const struct tile *tiles, long count) {
#ifdef __AVX512BF16__
    floats sums[ROW_PANELS][2] = {0};
    for (long pair = 0; pair < tiles->panel.in_size / 2; pair++) {
        const word inputs = ((const word *)tiles->x)[pair];
        FOR_EACH_PANEL {
            const words *weights = (const words *)tiles[at].panel.weights + 2 * pair;
            fetch_stream(&tiles->panel, weights, 2 * sizeof(words));
            sums[at][0] = add_pairs(sums[at][0], weights[0], inputs);
            sums[at][1] = add_pairs(sums[at][1], weights[1], inputs);
        }
    }
    FOR_EACH_PANEL store_row(tiles + at, 0, sums[at][0], sums[at][1]);
#endif
}
