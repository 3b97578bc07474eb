// Loads, stores and asynchronous copies. An address is two operands: a row, and a number to add to it.
#include "types.h"

#define GLOBAL_ADDRESS(index) (VALUE(u64, index) + operands[index + 1])
#define SHARED_ADDRESS(index) (BITS(index) + operands[index + 1])
#define MAX_ACCESS 32

// The operands of a load or a store. A 64-bit register counts as its two rows.
enum { ADDRESS = 0, PART_BYTES = 2, NUM_PARTS = 3, PARTS = 4 };

static int access_size(const int32_t *operands) { return operands[PART_BYTES] * operands[NUM_PARTS]; }

static void scatter_parts(Warp *warp, const int32_t *operands, int lane, const uint8_t *bytes) {
    for (int part = 0; part < operands[NUM_PARTS]; part++) {
        switch (operands[PART_BYTES]) {
            case 1: BITS(PARTS + part) = bytes[part]; break;
            case 2: BITS(PARTS + part) = ((const uint16_t *)bytes)[part]; break;
            default: BITS(PARTS + part) = ((const uint32_t *)bytes)[part];
        }
    }
}

static void gather_parts(Warp *warp, const int32_t *operands, int lane, uint8_t *bytes) {
    // Each part overwrites the surplus of the one before.
    for (int part = 0; part < operands[NUM_PARTS]; part++)
        memcpy(bytes + part * operands[PART_BYTES], &BITS(PARTS + part), 4);
}

OPERATION(ld_global) {
    int size = access_size(operands);
    EACH_ACTIVE_LANE scatter_parts(warp, operands, lane, read_global(warp, GLOBAL_ADDRESS(ADDRESS), size, size));
}

OPERATION(ld_shared) {
    int size = access_size(operands);
    EACH_ACTIVE_LANE scatter_parts(warp, operands, lane, read_shared(warp, SHARED_ADDRESS(ADDRESS), size));
}

OPERATION(st_global) {
    uint8_t bytes[MAX_ACCESS];
    EACH_ACTIVE_LANE {
        gather_parts(warp, operands, lane, bytes);
        write_global(warp, GLOBAL_ADDRESS(ADDRESS), bytes, access_size(operands));
    }
}

OPERATION(st_shared) {
    uint8_t bytes[MAX_ACCESS];
    EACH_ACTIVE_LANE {
        gather_parts(warp, operands, lane, bytes);
        write_shared(warp, SHARED_ADDRESS(ADDRESS), bytes, access_size(operands));
    }
}

// Operands: the shared address, the global one, the size, and how many bytes to read. The rest become zeros.
OPERATION(cp_async) {
    EACH_ACTIVE_LANE {
        uint8_t bytes[16] = {0};
        uint32_t size = BITS(4), num_read = BITS(5);
        if (num_read > size) fault(warp, "a copy of %u bytes reads %u", size, num_read);
        if (num_read) memcpy(bytes, read_global(warp, GLOBAL_ADDRESS(2), num_read, size), num_read);
        start_copy(warp, SHARED_ADDRESS(0), bytes, size);
    }
}

OPERATION(cp_async_commit_group) { warp->copies.num_groups++; }

OPERATION(cp_async_wait_group) { await_groups(warp, &warp->copies, warp->rows[operands[0]][0], finish_copy); }

// The operands of `ldmatrix` and `stmatrix`, which move 8 x 8 matrices of 16-bit values. Eight lanes give the
// addresses of a matrix's lines, and each lane's register holds two neighbouring values.
enum { IS_TRANSPOSED = 2, NUM_MATRICES = 3, MATRICES = 4 };
typedef uint16_t Square[8][8];

static void transpose(Square square) {
    Square old;
    memcpy(old, square, sizeof old);
    for (int line = 0; line < 8; line++)
        for (int column = 0; column < 8; column++) square[line][column] = old[column][line];
}

OPERATION(ldmatrix) {
    Square squares[4];
    for (int lane = 0; lane < 8 * operands[NUM_MATRICES]; lane++)
        memcpy(squares[lane / 8][lane % 8], read_shared(warp, SHARED_ADDRESS(ADDRESS), 16), 16);
    for (int matrix = 0; matrix < operands[NUM_MATRICES]; matrix++) {
        if (operands[IS_TRANSPOSED]) transpose(squares[matrix]);
        memcpy(warp->rows[operands[MATRICES + matrix]], squares[matrix], sizeof(Row));
    }
}

OPERATION(stmatrix) {
    Square squares[4];
    for (int matrix = 0; matrix < operands[NUM_MATRICES]; matrix++) {
        memcpy(squares[matrix], warp->rows[operands[MATRICES + matrix]], sizeof(Row));
        if (operands[IS_TRANSPOSED]) transpose(squares[matrix]);
    }
    for (int lane = 0; lane < 8 * operands[NUM_MATRICES]; lane++)
        write_shared(warp, SHARED_ADDRESS(ADDRESS), squares[lane / 8][lane % 8], 16);
}
