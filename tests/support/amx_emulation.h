// AMX's instructions in plain C, as Intel's manual defines them, so that a processor without them runs our kernel.
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __thread float registers[8][16][16];
__attribute__((weak)) long num_amx_products;

static inline void check_shapes(const uint8_t *config) {
    for (int at = 0; at < 64; at++)
        if (config[at] != (at == 0 ? 1 : at >= 16 && at < 32 && at % 2 == 0 ? 64 : at >= 48 && at < 56 ? 16 : 0)) abort();
}

static inline float element(int tile, int row, int at) {
    uint16_t bits[2] = {0};
    float value;
    memcpy(bits + 1, (char *)registers[tile][row] + 2 * at, 2);
    memcpy(&value, bits, 4);
    return value;
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define __AMX_BF16__ 1
#define syscall(...) 0
#define _tile_loadconfig(config) check_shapes((const uint8_t *)(config))
#define _tile_zero(tile) memset(registers[tile], 0, 1024)
#define _tile_loadd(tile, base, stride) \
    for (int row_ = 0; row_ < 16; row_++) memcpy(registers[tile][row_], (const char *)(base) + row_ * (stride), 64)
#define _tile_stored(tile, base, stride) \
    for (int row_ = 0; row_ < 16; row_++) memcpy((char *)(base) + row_ * (stride), registers[tile][row_], 64)
#define _tile_dpbf16ps(c, a, b)                                                             \
    for (int at_ = (num_amx_products++, 0); at_ < 16 * 16 * 32; at_++)                      \
    registers[c][at_ / 512][at_ / 32 % 16] +=                                               \
        element(a, at_ / 512, at_ % 32) * element(b, at_ % 32 / 2, at_ / 32 % 16 * 2 + at_ % 2)
