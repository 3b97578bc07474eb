// The matrix instructions `mma` and `wgmma`. Either way, a warp computes 16 rows of the result.
#include "types.h"

#define MAX_DEPTH 32
#define MAX_COLUMNS 256

enum { BF16, F16, TF32, E4M3, S8 };  // the types of inputs, as the assembler numbers them

typedef struct {
    int type, depth, num_columns;
    float left[16][MAX_DEPTH];
    float right[MAX_DEPTH][MAX_COLUMNS];
    uint32_t sums[16][MAX_COLUMNS];  // int32 for S8, and float32 otherwise
} Product;

static int size_of(int type) { return type == TF32 ? 4 : type <= F16 ? 2 : 1; }

// Decode 16 bytes: what four lanes hold in one register, or one piece of shared memory.
static inline void decode_piece(int type, const void *bytes, float *restrict values) {
#define DECODE(name, stored) \
    for (unsigned at = 0; at < 16 / sizeof(stored); at++) values[at] = decode_##name(((const stored *)bytes)[at])
    switch (type) {
        case BF16: DECODE(bf16, uint16_t); break;
        case F16: DECODE(f16, uint16_t); break;
        case TF32: DECODE(tf32, uint32_t); break;
        case E4M3: DECODE(e4m3, uint8_t); break;
        case S8: DECODE(s8, uint8_t); break;
    }
}

// Each register is eight rows of one piece. Even ones hold the upper rows, and odd ones the lower.
static void read_left_registers(Warp *warp, Product *product, const int32_t *registers) {
    int piece_length = 16 / size_of(product->type);
    for (int index = 0; index < 2 * product->depth / piece_length; index++)
        for (int row = 0; row < 8; row++) {
            float *values = &product->left[8 * (index % 2) + row][index / 2 * piece_length];
            decode_piece(product->type, &warp->rows[registers[index]][4 * row], values);
        }
}

// Each register is eight columns of one piece.
static void read_right_registers(Warp *warp, Product *product, const int32_t *registers) {
    int piece_length = 16 / size_of(product->type);
    for (int index = 0; index < product->depth / piece_length; index++)
        for (int column = 0; column < 8; column++) {
            float values[16];
            decode_piece(product->type, &warp->rows[registers[index]][4 * column], values);
            for (int at = 0; at < piece_length; at++) product->right[index * piece_length + at][column] = values[at];
        }
}

static inline uint32_t *sum_of(Product *product, int index, int lane) {
    return &product->sums[8 * (index / 2 % 2) + lane / 4][8 * (index / 4) + 2 * (lane % 4) + index % 2];
}

static void read_sums(Warp *warp, Product *product, const int32_t *registers, bool keeps) {
    for (int index = 0; index < product->num_columns / 2; index++)
        EACH_LANE *sum_of(product, index, lane) = keeps ? warp->rows[registers[index]][lane] : 0;
}

static void write_sums(Warp *warp, Product *product, const int32_t *registers) {
    for (int index = 0; index < product->num_columns / 2; index++)
        EACH_LANE warp->rows[registers[index]][lane] = *sum_of(product, index, lane);
}

static void multiply(Product *product) {
    typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
    for (int first_row = 0; first_row < 16; first_row += 8)
        for (int column = 0; column < product->num_columns; column += 8) {
            Eight totals[8] = {0};  // exact for S8 too
            for (int at = 0; at < product->depth; at++)
                for (int row = 0; row < 8; row++)
                    totals[row] += product->left[first_row + row][at] * *(Eight *)&product->right[at][column];
            for (int row = 0; row < 8; row++) {
                uint32_t *sums = &product->sums[first_row + row][column];
                if (product->type != S8) *(Eight *)sums += totals[row];
                else for (int at = 0; at < 8; at++) sums[at] += (int32_t)totals[row][at];
            }
        }
}

// Hopper aligns FP8 products and their running sum to the largest of them, and keeps 13 more bits.
static void multiply_coarsely(Product *product) {
    int num_columns = product->num_columns;
    for (int row = 0; row < 16; row++) {
        float units[MAX_COLUMNS], totals[MAX_COLUMNS];
        const float *left = product->left[row];
        uint32_t *sums = product->sums[row];
#define EACH_COLUMN for (int column = 0; column < num_columns; column++)
        EACH_COLUMN units[column] = 0x1p-100f + fabsf(decode_f32(sums[column]));
        for (int at = 0; at < product->depth; at++) EACH_COLUMN {
            float size = fabsf(left[at] * product->right[at][column]);
            units[column] = size > units[column] ? size : units[column];
        }
        EACH_COLUMN units[column] = decode_f32(encode_f32(units[column]) & 0x7F800000) * 0x1p-13f;
        EACH_COLUMN totals[column] = truncf(decode_f32(sums[column]) / units[column]);
        for (int at = 0; at < product->depth; at++)
            EACH_COLUMN totals[column] += truncf(left[at] * product->right[at][column] / units[column]);
        EACH_COLUMN sums[column] = encode_f32(totals[column] * units[column]);
    }
}

// Operands: the type and the depth as numbers; four results, four sums, four left rows and two right ones.
OPERATION(mma) {
    Product product;
    product.type = operands[0];
    product.depth = operands[1];
    product.num_columns = 8;
    read_sums(warp, &product, operands + 6, true);
    read_left_registers(warp, &product, operands + 10);
    read_right_registers(warp, &product, operands + 14);
    multiply(&product);
    write_sums(warp, &product, operands + 2);
}

// A matrix in shared memory, as a descriptor gives it. A line is a row on the left, or a column on the right.
typedef struct {
    uint32_t start, leading_offset, stride_offset;
    uint32_t span;       // the bytes of one swizzled run; 16 if there is no swizzle
    bool is_transposed;  // a piece runs across the lines, and not along one
} Layout;

static Layout layout_of(Warp *warp, int row, bool is_transposed) {
    static const uint32_t spans[] = {16, 128, 64, 32};
    uint64_t descriptor = wide_bits(warp, row, 0);
    return (Layout){
        .start = (descriptor & 0x3FFF) << 4,
        .leading_offset = (descriptor >> 16 & 0x3FFF) << 4,
        .stride_offset = (descriptor >> 32 & 0x3FFF) << 4,
        .span = spans[descriptor >> 62],
        .is_transposed = is_transposed,
    };
}

static uint32_t address_of(Layout layout, uint32_t line, uint32_t at, uint32_t size) {
    uint32_t address = layout.start, span = layout.span;
    if (layout.is_transposed) {
        uint32_t between_runs = span == 16 ? layout.stride_offset : layout.leading_offset;
        uint32_t between_eights = span == 16 ? layout.leading_offset : layout.stride_offset;
        address += line * size % span + line * size / span * between_runs + at % 8 * span + at / 8 * between_eights;
    } else {
        address += line / 8 * layout.stride_offset + line % 8 * span;
        address += span == 16 ? at * size / 16 * layout.leading_offset : at * size;
    }
    return address ^ (address >> 7 & (span / 16 - 1)) << 4;
}

// Read `num_lines` lines from `first_line` on, into `matrix`, which has the two strides given.
static inline void read_lines(Warp *warp, const Product *product, Layout layout, int first_line, int num_lines,
                              float *matrix, int line_stride, int depth_stride) {
    int size = size_of(product->type), piece_length = 16 / size;
    int piece_stride = layout.is_transposed ? line_stride : depth_stride;
    for (int line = 0; line < num_lines; line += layout.is_transposed ? piece_length : 1)
        for (int at = 0; at < product->depth; at += layout.is_transposed ? 1 : piece_length) {
            float values[16], *target = matrix + line * line_stride + at * depth_stride;
            uint32_t address = address_of(layout, first_line + line, at, size);
            decode_piece(product->type, start_matrix_read(warp, address), values);
            for (int index = 0; index < piece_length; index++) target[index * piece_stride] = values[index];
        }
}

// The first five operands are numbers. The left matrix is four rows of registers, or a descriptor.
enum {
    TYPE, NUM_COLUMNS, IS_LEFT_IN_REGISTERS, IS_LEFT_TRANSPOSED, IS_RIGHT_TRANSPOSED,
    KEEPS_SUMS, RIGHT, LEFT, SUMS = LEFT + 4,
};

OPERATION(wgmma) {
    Product product;
    product.type = operands[TYPE];
    product.depth = 32 / size_of(product.type);
    product.num_columns = operands[NUM_COLUMNS];
    if (operands[IS_LEFT_IN_REGISTERS]) {
        read_left_registers(warp, &product, operands + LEFT);
    } else {
        Layout left = layout_of(warp, operands[LEFT], operands[IS_LEFT_TRANSPOSED]);
        read_lines(warp, &product, left, 16 * (warp->index % 4), 16, product.left[0], MAX_DEPTH, 1);
    }
    Layout right = layout_of(warp, operands[RIGHT], operands[IS_RIGHT_TRANSPOSED]);
    read_lines(warp, &product, right, 0, product.num_columns, product.right[0], 1, MAX_COLUMNS);
    read_sums(warp, &product, operands + SUMS, decode_pred(warp->rows[operands[KEEPS_SUMS]][0]));
    if (product.type == E4M3) multiply_coarsely(&product);
    else multiply(&product);
    write_sums(warp, &product, operands + SUMS);
}

OPERATION(wgmma_commit_group) { warp->matrix_reads.num_groups++; }

OPERATION(wgmma_wait_group) {
    await_groups(warp, &warp->matrix_reads, warp->rows[operands[0]][0], finish_matrix_read);
}
