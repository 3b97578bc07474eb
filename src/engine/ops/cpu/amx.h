// Intel's matrix instructions. A pass makes up to 32 rows of 32 sums: tile registers 0 to 3 hold the sums, 4 and 5
// sixteen rows of inputs each, and 6 and 7 the two halves of a panel. All the rows of its shape are read.
#ifdef __AMX_BF16__
extern int has_amx;

// GCC does not know which memory these instructions touch.
#define TOUCH(memory) __asm__ volatile("" : : "r"(memory) : "memory")

// Shape the registers so that one instruction takes `step` bytes of each row of inputs, and a pass makes `num_rows`.
INLINE void shape_pass(int step, int num_rows) {
    const uint8_t upper = num_rows > 16 ? 16 : num_rows;
    const uint8_t lower = num_rows > 16 ? num_rows - 16 : 1;
    const struct {
        uint8_t palette, unused[15];
        uint16_t row_bytes[16];
        uint8_t num_rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, step, step, 64, 64}, {upper, upper, lower, lower, upper, lower, step / 4, step / 4}};
    TOUCH(&shapes);
    _tile_loadconfig(&shapes);
}

INLINE void shape_registers(int step) { shape_pass(step, 32); }

INLINE void clear_sums(void) {
    TOUCH(0);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

// Start from sums in memory, whose rows are `stride` bytes apart.
INLINE void load_sums(const void *sums, long stride, int has_32_rows) {
    TOUCH(sums);
    _tile_loadd(0, sums, stride);
    _tile_loadd(1, (const char *)sums + 64, stride);
    if (has_32_rows) {
        _tile_loadd(2, (const char *)sums + 16 * stride, stride);
        _tile_loadd(3, (const char *)sums + 16 * stride + 64, stride);
    }
}

// Add the product of one step. The strides are in bytes. `instruction` multiplies bfloat16 or bytes.
#define ADD_STRIDED_STEP(instruction, load_panel, x, x_stride, panel, panel_stride, has_32_rows) \
    do {                                                                                         \
        _tile_loadd(4, x, x_stride);                                                             \
        load_panel(6, panel, panel_stride);                                                      \
        instruction(0, 4, 6);                                                                    \
        load_panel(7, (const char *)(panel) + 64, panel_stride);                                 \
        instruction(1, 4, 7);                                                                    \
        if (!(has_32_rows)) break;                                                               \
        _tile_loadd(5, (const char *)(x) + 16 * (x_stride), x_stride);                           \
        instruction(2, 5, 6);                                                                    \
        instruction(3, 5, 7);                                                                    \
    } while (0)

// The same for a panel of weights, which is contiguous and should not displace the inputs from the L1 cache.
#define ADD_STEP(instruction, x, x_stride, panel, has_32_rows) \
    ADD_STRIDED_STEP(instruction, _tile_stream_loadd, x, x_stride, panel, 128, has_32_rows)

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
