// AMX's instructions in plain C, as Intel's manual defines them, so that a processor without them runs our kernels.
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __thread union {
    float floats[16];
    int32_t ints[16];
    uint16_t halves[32];
    uint8_t bytes[64];
} registers[8][16];
static __thread struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t num_rows[16];
} shapes_;
__attribute__((weak)) long num_amx_products;

static inline float element(int tile, int row, int at) {
    const uint32_t bits = (uint32_t)registers[tile][row].halves[at] << 16;
    float value;
    return memcpy(&value, &bits, 4), value;
}

static inline void emulate(int c, int a, int b, int of_bytes) {
    const int depth = shapes_.row_bytes[a];
    if (shapes_.palette != 1 || depth != 4 * shapes_.num_rows[b] || shapes_.num_rows[a] != shapes_.num_rows[c]) abort();
    num_amx_products++;
    for (int row = 0; row < shapes_.num_rows[c]; row++)
        for (int column = 0; column < shapes_.row_bytes[c] / 4; column++) {
            for (int at = 0; of_bytes && at < depth; at++)
                registers[c][row].ints[column] += (int8_t)registers[a][row].bytes[at] * registers[b][at / 4].bytes[4 * column + at % 4];
            for (int at = 0; !of_bytes && at < depth / 2; at++)
                registers[c][row].floats[column] += element(a, row, at) * element(b, at / 2, 2 * column + at % 2);
        }
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#undef _tile_dpbsud
#define __AMX_BF16__ 1
#define syscall(...) 0
#define EACH_ROW(tile) for (int row_ = 0; row_ < shapes_.num_rows[tile]; row_++)
#define _tile_loadconfig(config) memcpy(&shapes_, config, 64)
#define _tile_zero(tile) memset(registers[tile], 0, 1024)
#define _tile_loadd(tile, base, stride) \
    EACH_ROW(tile) memcpy(&registers[tile][row_], (const char *)(base) + row_ * (stride), shapes_.row_bytes[tile])
#define _tile_stream_loadd _tile_loadd
#define _tile_stored(tile, base, stride) \
    EACH_ROW(tile) memcpy((char *)(base) + row_ * (stride), &registers[tile][row_], shapes_.row_bytes[tile])
#define _tile_dpbf16ps(c, a, b) emulate(c, a, b, 0)
#define _tile_dpbsud(c, a, b) emulate(c, a, b, 1)
