// A panel's product for integer weights and several rows, which were rounded to 8 bits: by AMX, VNNI or AVX2.
// A piece of the panel is unpacked once, and all rows are then multiplied by it.
#include "dots.h"

#ifdef BYTEWISE
#define MAX_ROWS (LANES == 16 ? 6 : HAS_VNNI ? 5 : 4)
#else
#define MAX_ROWS 1
#endif
#define PIECE 2048          // inputs
#define UNPACKED_PIECE 512  // inputs, whose codes stay in the L1 cache once they are unpacked

typedef float vector __attribute__((vector_size(4 * LANES)));  // which aliases nothing, and so stays in a register

struct piece {
    const words *codes;          // unpacked
    const struct group *groups;  // for each block
    long first_input, num_blocks, block_size;
    int is_first, is_last;
};

INLINE struct block block_of(const struct row_pointers *blocks, int row) {
    const union bits scale = {.word = input_of(blocks, row, 0)};
    const union bits negated_sum = {.word = input_of(blocks, row, 1)};
    return (struct block){scale.value, negated_sum.value, input_of(blocks, row, 2)};
}

// Add a chunk's products to `sums`, and prefetch `ahead_step` bytes of the next panel from `ahead` on.
INLINE void add_chunk(int num_rows, ints sums[][2], const words *codes, const struct row_pointers *rows, const struct tile *tile,
                      long ahead, long ahead_step, enum method method) {
    const long step_bytes = 2 * sizeof(words);
    UNROLLED for (int step = 0; step < CHUNK_VECTORS / 2; step++) {
        if (ahead_step > step_bytes) fetch_lines(ahead_of(tile, ahead + step * step_bytes), step_bytes);
        else if (!step) fetch_lines(tile->next + ahead, step_bytes);  // with many tiles, one stream is fast enough
        const words low = codes[2 * step];
        const words high = codes[2 * step + 1];
        UNROLLED for (int row = 0; row < num_rows; row++) {
            const word inputs = input_of(rows, row, step);
            sums[row][0] = add_dots(sums[row][0], low, inputs, method);
            sums[row][1] = add_dots(sums[row][1], high, inputs, method);
        }
    }
}

// Multiply the rows from `first_row` on by a piece. Between pieces, their totals wait in `kept`.
INLINE void multiply_tile(int num_rows, struct tile *tile, const struct piece *piece, long first_row, floats kept[][2],
                          enum method method, enum numbers numbers) {
    const long size = piece->block_size;
    const words *codes = piece->codes;
    const words *end = codes + piece->num_blocks * size / CHUNK * CHUNK_VECTORS;
    const struct group *next_group = piece->groups;
    const long ahead_step = tile->ahead_step;
    long ahead = tile->ahead;
    const float *x = tile->x + first_row * tile->x_stride;
    struct row_pointers rows = point_at_rows(x + piece->first_input / 4, tile->x_stride);
    long to_blocks = (const char *)(blocks_of(&tile->panel, x) + (piece->first_input >> __builtin_ctzl(size))) - rows.first;

    vector totals[MAX_ROWS][2] = {0};
    UNROLLED for (int row = 0; row < num_rows; row++)
        UNROLLED for (int half = 0; half < 2; half++) {
            if (!piece->is_first) totals[row][half] = kept[first_row + row][half];
            if (piece->is_last) __builtin_prefetch(tile->output + (first_row + row) * tile->output_stride + half * LANES, 1, 2);
        }
    do {
        ints sums[MAX_ROWS][2];
        struct row_pointers blocks = moved(rows, to_blocks);
        UNROLLED for (int row = 0; row < num_rows; row++) {
            const struct block block = block_of(&blocks, row);
            sums[row][0] = sums[row][1] = first_dots(&block, method);
        }
        long left = size;
        do {
            add_chunk(num_rows, sums, codes, &rows, tile, ahead, ahead_step, method);
            advance(&rows, CHUNK / 4);
            ahead += ahead_step;
            codes += CHUNK_VECTORS;
        } while (left -= CHUNK);

        to_blocks -= size;
        blocks = moved(rows, to_blocks);
        to_blocks += sizeof(struct block);
        const struct group group = numbers == BY_ROW ? (struct group){0} : *next_group++;
        UNROLLED for (int row = 0; row < num_rows; row++) {
            const struct block block = block_of(&blocks, row);
            UNROLLED for (int half = 0; half < 2; half++)
                totals[row][half] = add_block(totals[row][half], whole_dots(sums[row][half], &block, method), &block, &group, half, numbers);
        }
    } while (codes < end);

    tile->ahead = ahead;
    if (piece->is_last && tile->num_columns >= PANEL) {
        UNROLLED for (int row = 0; row < num_rows; row++) store_row(tile, first_row + row, totals[row][0], totals[row][1]);
        return;
    }
    UNROLLED for (int row = 0; row < num_rows; row++)
        UNROLLED for (int half = 0; half < 2; half++) kept[first_row + row][half] = totals[row][half];
    for (long row = first_row; piece->is_last && row < first_row + num_rows; row++) store_row(tile, row, kept[row][0], kept[row][1]);
}

INLINE void multiply_rows(struct tile *tile, const struct piece *piece, floats kept[][2], long num_rows, enum method method) {
    const enum numbers numbers = numbers_of(&tile->panel);
    for (long first = 0, rows; first < num_rows; first += rows) {
        rows = next_tile_rows(num_rows - first, MAX_ROWS);
        if (numbers == BY_ROW) WITH_CONSTANT_ROWS(multiply_tile, rows, MAX_ROWS, tile, piece, first, kept, method, BY_ROW);
        else if (numbers == SCALES) WITH_CONSTANT_ROWS(multiply_tile, rows, MAX_ROWS, tile, piece, first, kept, method, SCALES);
        else WITH_CONSTANT_ROWS(multiply_tile, rows, MAX_ROWS, tile, piece, first, kept, method, SCALES_AND_OFFSETS);
    }
}

static __attribute__((noinline)) void multiply_piece(struct tile *tile, const struct piece *piece, floats kept[][2], long num_rows) {
    const enum method method = method_for(tile->panel.storage);
    if (method == BY_SIGNS) multiply_rows(tile, piece, kept, num_rows, BY_SIGNS);
    else if (method == IN_HALVES) multiply_rows(tile, piece, kept, num_rows, IN_HALVES);
    else multiply_rows(tile, piece, kept, num_rows, DIRECT);
}

#ifdef __AMX_BF16__
#define AMX_STEP 64  // inputs, at most

INLINE long amx_step(long size) { return size < AMX_STEP ? size : AMX_STEP; }

// Multiply up to 32 rows. A block's sums are scaled while AMX makes the next one's.
INLINE void multiply_tile_by_amx(struct tile *tile, const struct piece *piece, const float *x, floats totals[][2], long num_rows,
                                 enum numbers numbers) {
    const long size = piece->block_size;
    const long x_stride = tile->x_stride;
    const struct block *blocks = blocks_of(&tile->panel, x) + piece->first_input / size;
    const char *inputs = (const char *)x + piece->first_input;
    ints sums[2][32][2] __attribute__((aligned(64)));
    for (long index = 0; index <= piece->num_blocks; index++) {
        if (index < piece->num_blocks) {
            clear_sums();
            for (long chunk = 0; chunk < size / CHUNK; chunk++) fetch_ahead(tile);
            for (long at = index * size; at < (index + 1) * size; at += amx_step(size))
                ADD_STEP(_tile_dpbsud, inputs + at, 4 * x_stride, (const char *)piece->codes + at * PANEL, num_rows > 16);
        }
        for (int row = 0; index && row < num_rows; row++) {
            const struct block block = *(const struct block *)((const float *)(blocks + index - 1) + row * x_stride);
            UNROLLED for (int half = 0; half < 2; half++) {
                const ints dots = sums[~index & 1][row][half] + block.zero_term;
                totals[row][half] = add_block(totals[row][half], dots, &block, piece->groups + index - 1, half, numbers);
            }
        }
        if (index < piece->num_blocks) store_sums(sums[index & 1], sizeof sums[0][0], num_rows > 16);
    }
}

static void multiply_piece_by_amx(struct tile *tile, const struct piece *piece, floats totals[][2], long num_rows) {
    const enum numbers numbers = numbers_of(&tile->panel);
    if (piece->is_first) memset(totals, 0, num_rows * sizeof totals[0]);
    for (long first = 0; first < num_rows; first += 32) {
        const long rows = num_rows - first < 32 ? num_rows - first : 32;
        const float *x = tile->x + first * tile->x_stride;
        if (numbers == BY_ROW) multiply_tile_by_amx(tile, piece, x, totals + first, rows, BY_ROW);
        else if (numbers == SCALES) multiply_tile_by_amx(tile, piece, x, totals + first, rows, SCALES);
        else multiply_tile_by_amx(tile, piece, x, totals + first, rows, SCALES_AND_OFFSETS);
    }
    for (long row = 0; piece->is_last && row < num_rows; row++) store_row(tile, row, totals[row][0], totals[row][1]);
}
#endif

INLINE void unpack_chunks_of(words *restrict bytes, const struct matrix *own_panel, long first, long count, struct tile *own_tile,
                             enum storage storage) {
    // These copies stay in registers, though the bytes that are written could alias anything.
    const struct matrix panel = *own_panel;
    struct tile tile = own_tile ? *own_tile : (struct tile){0};
    for (long index = first; index < first + count; index++, bytes += CHUNK_VECTORS) {
        fetch_ahead(&tile);
        const struct chunk chunk = chunk_at(&panel, index, storage);
        UNROLLED for (int vector = 0; vector < CHUNK_VECTORS; vector++) bytes[vector] = unpack(&chunk, vector, storage);
    }
    if (own_tile) own_tile->ahead = tile.ahead;
}

void unpack_chunks(words *bytes, const struct matrix *panel, long first, long count, struct tile *tile) {
    WITH_CONSTANT_STORAGE(unpack_chunks_of, panel->storage, bytes, panel, first, count, tile);
}

void multiply_bytes(struct tile tile, long num_rows) {
    const struct matrix *panel = &tile.panel;
    const long size = block_size(panel);
    const int is_packed = panel->storage != INT8;
    void (*multiply)(struct tile *, const struct piece *, floats[][2], long) = multiply_piece;
    long num_passes = count_tiles(num_rows, MAX_ROWS);
#ifdef __AMX_BF16__
    if (has_amx && num_rows > (size < AMX_STEP ? 24 : 12)) {
        shape_registers(amx_step(size));
        multiply = multiply_piece_by_amx;
        num_passes = (num_rows + 31) / 32;
    }
#endif
    num_passes += is_packed;
    const long chunk_bytes = bits_of(panel->storage) * sizeof(words);
    tile.ahead_step = (chunk_bytes + num_passes - 1) / num_passes;

    const long length = is_packed ? UNPACKED_PIECE : PIECE;
    words codes[UNPACKED_PIECE / CHUNK * CHUNK_VECTORS] __attribute__((aligned(64)));
    struct group groups[PIECE / CHUNK] __attribute__((aligned(64)));
    floats totals[num_rows][2] __attribute__((aligned(64)));
    for (long first = 0, count; first < panel->in_size; first += count) {
        // The last two pieces share what is left, so that neither is very short.
        const long left = panel->in_size - first;
        count = left <= length ? left : left < 2 * length ? (left / 2 + size - 1) & -size : length;
        const struct piece piece = {
            .codes = is_packed ? codes : (const words *)(panel->weights + first * PANEL),
            .groups = groups,
            .first_input = first,
            .num_blocks = count / size,
            .block_size = size,
            .is_first = first == 0,
            .is_last = count == left,
        };
        if (is_packed) unpack_chunks(codes, panel, first / CHUNK, count / CHUNK, &tile);
        for (long index = 0; panel->scales && index < piece.num_blocks; index++) groups[index] = group_at(panel, first + index * size);
        // The arrays go on into the next panel.
        for (long index = 0; panel->scales && index < piece.num_blocks; index++) fetch_numbers(panel, first + count + index * size, size);
        multiply(&tile, &piece, totals, num_rows);
    }
}
