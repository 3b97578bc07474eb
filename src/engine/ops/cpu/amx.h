// Intel's matrix instructions. A pass makes up to 32 rows of 32 sums: tile registers 0 to 3 hold the sums, 4 and 5
// sixteen rows of inputs each, and 6 and 7 the two halves of a panel. All 16 rows of a register are read.
#ifdef __AMX_BF16__
extern int has_amx;

#define AMX_MIN_ROWS 4
// GCC does not know which memory these instructions touch.
#define TOUCH(memory) __asm__ volatile("" : : "r"(memory) : "memory")

// Shape the registers so that one instruction takes `step` bytes of each row of inputs.
INLINE void shape_registers(int step) {
    const struct {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t num_rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, step, step, 64, 64}, {16, 16, 16, 16, 16, 16, step / 4, step / 4}};
    TOUCH(&shapes);
    _tile_loadconfig(&shapes);
}

INLINE void clear_sums(void) {
    TOUCH(0);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

// Add the product of one step. `x_stride` is in bytes. `instruction` multiplies bfloat16 or bytes.
#define ADD_STEP(instruction, x, x_stride, panel, has_32_rows)          \
    do {                                                                \
        _tile_loadd(4, x, x_stride);                                    \
        _tile_stream_loadd(6, panel, 128);                              \
        instruction(0, 4, 6);                                           \
        _tile_stream_loadd(7, (const char *)(panel) + 64, 128);         \
        instruction(1, 4, 7);                                           \
        if (!(has_32_rows)) break;                                      \
        _tile_loadd(5, (const char *)(x) + 16 * (x_stride), x_stride);  \
        instruction(2, 5, 6);                                           \
        instruction(3, 5, 7);                                           \
    } while (0)

// Store the sums as rows that are `stride` bytes apart.
INLINE void store_sums(void *sums, long stride, int has_32_rows) {
    _tile_stored(0, sums, stride);
    _tile_stored(1, (char *)sums + 64, stride);
    if (has_32_rows) {
        _tile_stored(2, (char *)sums + 16 * stride, stride);
        _tile_stored(3, (char *)sums + 16 * stride + 64, stride);
    }
    TOUCH(sums);
}
#endif
