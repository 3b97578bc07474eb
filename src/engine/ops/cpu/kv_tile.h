// Copies a tile's keys and values from the KV pool into the layout in which attention multiplies them.
//
// Each becomes a matrix whose rows are summed over: a row is a dimension of the keys, or one key's value. With
// `in_pairs`, a word holds two bfloat16 of neighbouring rows. A matrix is stored as strips of its columns.
#include "paged.h"

#define STRIP_VECTORS 4
#define STRIP (STRIP_VECTORS * LANES)

typedef words strip_row[STRIP_VECTORS];

// Return how many lines to fetch while `count` elements are copied. It is half as many, and products fetch the rest.
INLINE long lines_to_fetch(long count, enum storage storage) { return divide_up(bytes_of(count, storage), 2 * LINE); }

// Load the first `count` bytes of a vector. The rest are 0.
INLINE words load_bytes(const char *bytes, long count) {
#ifdef __AVX512BW__
    return (words)_mm512_maskz_loadu_epi8(~0ull >> (64 - count), bytes);
#else
    words vector = {0};
    memcpy(&vector, bytes, count);
    return vector;
#endif
}

// Load `count` elements as float32. The other lanes are 0.
INLINE words load_elements(const char *elements, long count, enum storage storage) {
    if (count == LANES) return (words)load_floats(elements, 0, storage);
    const words padded = load_bytes(elements, bytes_of(count, storage));
    return (words)load_floats(&padded, 0, storage);
}

// Load `count` bfloat16 as they are, two to a word. The rest are 0.
INLINE words load_pairs(const char *elements, long count) {
    return count == 2 * LANES ? *(const words *)elements : load_bytes(elements, 2 * count);
}

// Transpose `count` dimensions of LANES keys into the first vector of each of the `rows`.
INLINE void turn_keys(strip_row *rows, const char *keys, const long *offsets, long count, enum storage storage,
                      int in_pairs) {
    words square[LANES];
#pragma GCC unroll 16
    for (int key = 0; key < LANES; key++) {
        const char *elements = keys + offsets[key];
        square[key] = storage == BFLOAT16 ? load_pairs(elements, count) : load_elements(elements, count, storage);
    }
    transpose_square(square);
#pragma GCC unroll 16
    for (int row = 0; row < LANES; row++) {
        if (storage == BFLOAT16 && !in_pairs) {
            rows[2 * row][0] = square[row] << 16;
            rows[2 * row + 1][0] = square[row] & 0xFFFF0000;
        } else {
            rows[row][0] = square[row];
        }
    }
}

// Fill a tile, whose strips have `height` rows, with the keys in `copied`. A key is a column, and the others are 0.
INLINE void copy_keys(strip_row *tile, long height, const char *keys, const long *offsets, struct range copied,
                      long head_size, enum storage storage, int in_pairs, struct ahead *ahead) {
    const long step = storage == BFLOAT16 ? 2 * LANES : LANES;
    for (long key = 0; key < TILE_KEYS; key += LANES) {
        strip_row *rows = (strip_row *)&tile[key / STRIP * height][key % STRIP / LANES];
        if (key < copied.start || copied.end <= key) {
            for (long row = 0; row < height; row++) rows[row][0] = (words){0};
            continue;
        }
        for (long dim = 0; dim < head_size; dim += step) {
            const char *elements = keys + bytes_of(dim, storage);
            strip_row *target = rows + (dim >> in_pairs);
            fetch_lines(ahead, lines_to_fetch(LANES * step, storage));
            if (dim + step <= head_size) turn_keys(target, elements, offsets + key, step, storage, in_pairs);
            else turn_keys(target, elements, offsets + key, head_size - dim, storage, in_pairs);
        }
    }
}

// Return `count` dimensions of the value at the first of `offsets`, or their pairs with those of the second.
INLINE words load_values(const char *values, const long *offsets, long count, enum storage storage, int in_pairs) {
    const words first = load_elements(values + offsets[0], count, storage);
    if (!in_pairs) return first;
    return first >> 16 | load_elements(values + offsets[1], count, storage);
}

// Fill the rows of a tile for the keys in `copied` with their values. A dimension is a column.
INLINE void copy_values(strip_row *tile, const char *values, const long *offsets, struct range copied, long head_size,
                        enum storage storage, int in_pairs, struct ahead *ahead) {
    const long height = TILE_KEYS >> in_pairs;
    for (long key = copied.start; key < copied.end; key += 1 + in_pairs) {
        strip_row *row = tile + (key >> in_pairs);
        long dim = 0;
        for (; dim + STRIP <= head_size; dim += STRIP, row += height) {
            fetch_lines(ahead, lines_to_fetch(STRIP << in_pairs, storage));
#pragma GCC unroll 4
            for (int vector = 0; vector < STRIP_VECTORS; vector++) {
                const char *elements = values + bytes_of(dim + vector * LANES, storage);
                (*row)[vector] = load_values(elements, offsets + key, LANES, storage, in_pairs);
            }
        }
        for (words *vector = *row; dim < head_size; dim += LANES, vector++) {
            const long count = least(head_size - dim, LANES);
            *vector = load_values(values + bytes_of(dim, storage), offsets + key, count, storage, in_pairs);
        }
    }
}
