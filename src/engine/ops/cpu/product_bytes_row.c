// One row's product with integer weights. It is bound by reading them, and unpacks them in registers.
#include "dots.h"

#define NUMBERS_LEAD 384  // inputs, by which the prefetches of scales are ahead

INLINE void multiply_panels(const struct tile *tiles, long count, enum storage storage) {
    const struct matrix *form = &tiles->panel;
    const long size = block_size(form);
    const enum method method = method_for(storage);
    const enum numbers numbers = numbers_of(form);
    const struct block *block = blocks_of(form, tiles->x);
    floats totals[ROW_PANELS][2] = {0};
    for (long start = 0; start < form->in_size; start += size, block++) {
        ints sums[ROW_PANELS][2];
        UNROLLED for (int at = 0; at < ROW_PANELS; at++) sums[at][0] = sums[at][1] = first_dots(block, method);
#pragma GCC unroll 1
        for (unsigned long index = start / CHUNK; index < (start + size) / CHUNK; index++) {
            const word *inputs = (const word *)tiles->x + index * CHUNK / 4;
            FOR_EACH_PANEL {
                const struct chunk chunk = chunk_at(&tiles[at].panel, index, storage);
                fetch_stream(form, chunk.planes, bits_of(storage) * sizeof(words));
                UNROLLED for (int vector = 0; vector < CHUNK_VECTORS; vector++)
                    sums[at][vector % 2] = add_dots(sums[at][vector % 2], unpack(&chunk, vector, storage), inputs[vector / 2], method);
            }
        }
        FOR_EACH_PANEL {
            struct group group = {0};
            if (numbers != BY_ROW) {
                fetch_numbers(&tiles[at].panel, start + NUMBERS_LEAD, size);
                group = group_at(&tiles[at].panel, start);
            }
            UNROLLED for (int half = 0; half < 2; half++)
                totals[at][half] = add_block(totals[at][half], whole_dots(sums[at][half], block, method), block, &group, half, numbers);
        }
    }
    FOR_EACH_PANEL store_row(tiles + at, 0, totals[at][0], totals[at][1]);
}

void multiply_row_bytes(const struct tile *tiles, long count) {
    WITH_CONSTANT_STORAGE(multiply_panels, tiles->panel.storage, tiles, count);
}
