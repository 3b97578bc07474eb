// Copies a matrix's rows into panels. packing.py does the same for the small arrays beside them.
#include "codes.h"

// Copy `count` words from each of a panel's rows, so that each row becomes a column. Rows past `height` are zeros.
INLINE void gather(word *columns, const word *rows, long count, long stride, long height) {
    long done = 0;
    for (; height >= PANEL && done + LANES <= count; done += LANES)
        for (int half = 0; half < 2; half++)
            transpose(columns + done * PANEL + half * LANES, PANEL, rows + half * LANES * stride + done, stride);
    for (; done < count; done++)
        for (long row = 0; row < PANEL; row++) columns[done * PANEL + row] = row < height ? rows[row * stride + done] : 0;
}

// Spread the first or the last four codes of each word, at the NIBBLE_SHIFTS of quantized_weight.py, over its bytes.
INLINE words nibbles_as_bytes(words eights, int which) {
    const words fours = eights >> 8 * which;
    return (fours & 0xF) | (fours >> 8 & 0xF00) | (fours << 12 & 0xF0000) | (fours << 4 & 0xF000000);
}

// Add `bits` of each code, from the bit `place` on, to a `plane`. This is the inverse of `bits_from_plane`.
INLINE void add_to_plane(words *plane, int bits, int vector, int place, words codes) {
    const int vectors_in_one = 8 / bits;
    const uint32_t mask = ((1u << bits) - 1) * 0x01010101;
    plane[vector / vectors_in_one] |= (codes >> place & mask) << bits * (vector % vectors_in_one);
}

// Pack a chunk whose words are still as QuantizedWeight has them.
INLINE void pack_chunk(words *chunk, const words *columns, enum storage storage) {
    const int low_bits = low_bits_of(storage);
    const int high_bits = bits_of(storage) - low_bits;
    words planes[CHUNK_VECTORS] = {0};
    UNROLLED for (int vector = 0; vector < CHUNK_VECTORS; vector++) {
        const int step = vector / 2;
        words codes = bits_of(storage) == 4 ? nibbles_as_bytes(columns[step / 2 * 2 + vector % 2], step % 2) : columns[vector];
        if (storage == INT8) codes ^= 0x80808080;  // the instructions take unsigned codes
        add_to_plane(planes, low_bits, vector, 0, codes);
        if (high_bits) add_to_plane(planes + low_bits, high_bits, vector, low_bits, codes);
    }
    memcpy(chunk, planes, bits_of(storage) * sizeof(words));
}

INLINE void pack_codes(words *panel, const word *rows, long width, long stride, long height, enum storage storage) {
    const long words_in_chunk = bits_of(storage) == 4 ? CHUNK / 8 : CHUNK / 4;
    const long chunks_at_once = 16 / words_in_chunk;
    for (long first = 0; first < width / CHUNK; first += chunks_at_once) {
        const long count = width / CHUNK - first < chunks_at_once ? width / CHUNK - first : chunks_at_once;
        words columns[16][2];
        gather((word *)columns, rows + first * words_in_chunk, count * words_in_chunk, stride, height);
        for (long chunk = 0; chunk < count; chunk++)
            pack_chunk(panel + (first + chunk) * bits_of(storage), columns[chunk * words_in_chunk], storage);
    }
}

// Fill the weights of `matrix`, which is `count` matrices, from a stack of their `rows`. The `stride` is in words.
// The storage is one of those whose words hold several inputs' weights, or float32.
void pack_weights(const struct matrix *matrix, long count, const word *rows, long stride) {
    const long panel_bytes = matrix->in_size * PANEL * bits_of(matrix->storage) / 8;
#pragma omp parallel for if (count * matrix->out_size * matrix->in_size > WORTH_THREADS)
    for (long index = 0; index < count * num_panels(matrix); index++) {
        const long first_row = index % num_panels(matrix) * PANEL;
        const long height = matrix->out_size - first_row;
        const word *source = rows + (index / num_panels(matrix) * matrix->out_size + first_row) * stride;
        void *panel = (char *)matrix->weights + index * panel_bytes;
        if (multiplies_bytes(matrix)) {
            WITH_CONSTANT_STORAGE(pack_codes, matrix->storage, panel, source, matrix->in_size, stride, height);
        } else {
            gather(panel, source, panel_bytes / PANEL / 4, stride, height);
        }
    }
}
