// AMX's instructions in plain C, as Intel's manual defines them, so that a processor without them runs our kernels.
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __thread union {
    float floats[16];
    int32_t ints[16];
    uint8_t bytes[64];
} registers[8][16];
static __thread struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t num_rows[16];
} shapes_;
__attribute__((weak)) long num_amx_products;

// The instruction reads and writes a subnormal number as 0.
static inline __m512 flushed(__m512 x) {
    const int subnormal = 0x20;
    return _mm512_mask_and_ps(x, _mm512_fpclass_ps_mask(x, subnormal), x, _mm512_set1_ps(-0.0f));
}

// Return the even or the odd bfloat16 of each pair.
static inline __m512 elements(__m512i pairs, int are_odd) {
    const __m512i bits = are_odd ? _mm512_and_si512(pairs, _mm512_set1_epi32(0xFFFF0000)) : _mm512_slli_epi32(pairs, 16);
    return flushed(_mm512_castsi512_ps(bits));
}

// The even and the odd elements are summed apart, from 0. Their total is then added to the old sum. So this rounds
// differently from AVX512-BF16, which adds each product to the old sum.
static inline void add_bfloat16_products(int c, int a, int b, int row) {
    __m512 chains[2] = {0};
    for (int pair = 0; pair < shapes_.num_rows[b]; pair++) {
        const __m512i factors = _mm512_set1_epi32(registers[a][row].ints[pair]);
        const __m512i terms = _mm512_loadu_si512(&registers[b][pair]);
        for (int odd = 0; odd < 2; odd++)
            chains[odd] = flushed(_mm512_fmadd_ps(elements(factors, odd), elements(terms, odd), chains[odd]));
    }
    const __m512 old = flushed(_mm512_loadu_ps(registers[c][row].floats));
    const __mmask16 columns = (1 << shapes_.row_bytes[c] / 4) - 1;
    _mm512_mask_storeu_ps(registers[c][row].floats, columns, flushed(old + flushed(chains[0] + chains[1])));
}

static inline void add_byte_products(int c, int a, int b, int row) {
    for (int column = 0; column < shapes_.row_bytes[c] / 4; column++)
        for (int at = 0; at < shapes_.row_bytes[a]; at++)
            registers[c][row].ints[column] += (int8_t)registers[a][row].bytes[at] * registers[b][at / 4].bytes[4 * column + at % 4];
}

// Where the processor would fault, this aborts. New shapes also clear all the registers.
static inline void load_shapes(const void *shapes) {
    memcpy(&shapes_, shapes, 64);
    if (shapes_.palette != 1) abort();
    for (int at = 0; at < sizeof shapes_.unused; at++)
        if (shapes_.unused[at]) abort();
    for (int tile = 0; tile < 16; tile++) {
        const int num_rows = shapes_.num_rows[tile];
        const int row_bytes = shapes_.row_bytes[tile];
        if (num_rows > (tile < 8 ? 16 : 0) || row_bytes > 64 || (num_rows == 0) != (row_bytes == 0)) abort();
    }
    memset(registers, 0, sizeof registers);
}

// Return the number of rows of a register, which must have a shape of whole words.
static inline int rows_of(int tile) {
    if (!shapes_.num_rows[tile] || shapes_.row_bytes[tile] % 4) abort();
    return shapes_.num_rows[tile];
}

static inline void emulate(int c, int a, int b, int of_bytes) {
    if (c == a || c == b || a == b) abort();
    if (shapes_.row_bytes[a] != 4 * rows_of(b) || rows_of(a) != rows_of(c) || shapes_.row_bytes[b] != shapes_.row_bytes[c]) abort();
    num_amx_products++;
    for (int row = 0; row < shapes_.num_rows[c]; row++) {
        if (of_bytes) add_byte_products(c, a, b, row);
        else add_bfloat16_products(c, a, b, row);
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
#define EACH_ROW(tile) for (int row_ = 0; row_ < rows_of(tile); row_++)
#define _tile_loadconfig(config) load_shapes(config)
#define _tile_zero(tile) EACH_ROW(tile) memset(&registers[tile][row_], 0, 64)
#define _tile_loadd(tile, base, stride) \
    EACH_ROW(tile) memcpy(&registers[tile][row_], (const char *)(base) + row_ * (stride), shapes_.row_bytes[tile])
#define _tile_stream_loadd _tile_loadd
#define _tile_stored(tile, base, stride) \
    EACH_ROW(tile) memcpy((char *)(base) + row_ * (stride), &registers[tile][row_], shapes_.row_bytes[tile])
#define _tile_dpbf16ps(c, a, b) emulate(c, a, b, 0)
#define _tile_dpbsud(c, a, b) emulate(c, a, b, 1)
