// The state of the machine that runs PTX. It runs one program (CTA) at a time, and one warp of it at a time.
#pragma once
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define LANES 32
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)
#define EACH_ACTIVE_LANE EACH_LANE if (warp->active[lane])
#define SHARED_BASE 1024  // the address of `global_smem`
#define POISON 0xFF       // a NaN in every float type

typedef struct Warp Warp;
typedef uint32_t Row[LANES];  // One register of a warp. A 64-bit one takes two rows, with the low half first.

// PTX's `add.s32` is the function `ptx_add_s32`. Operands are rows, unless its comment says otherwise.
typedef void Operation(Warp *warp, const int32_t *operands);
#define OPERATION(name) void ptx_##name(Warp *warp, const int32_t *operands)

// This and the next three structures have twins in the Python code.
enum { PLAIN, COLLECTIVE, BARRIER, BRANCH };  // All lanes of a warp run the second and third kind together.

typedef struct {
    Operation *run;
    int32_t flow;
    int32_t first_operand;
    int32_t guard;  // the row of its predicate, or -1
    int32_t is_guard_negated;
} Instruction;

typedef struct {
    uint64_t start, end;
} Region;

typedef struct {
    const Instruction *code;
    const int32_t *operands;
    const Row *first_rows;  // the special registers, the parameters and the constants
    const Region *regions;  // of the kernel's tensors; they do not overlap
    const Region *scratch;  // where programs may race, as nothing reads the result
    int32_t num_instructions, num_first_rows, num_rows, num_regions, num_scratch;
    int32_t num_warps, shared_bytes, grid[3];
    int32_t failed_instruction;
    char fault[200];
} Launch;

enum { TID, LANE_ID, CTA_ID };  // The special registers' rows. CTA_ID has one for each axis.

// An asynchronous operation on up to 16 bytes of shared memory that has not been waited for.
typedef struct {
    uint32_t group, address, size;
    uint8_t bytes[16];
} Pending;

typedef struct {
    Pending *items;
    uint32_t count, capacity, num_groups;
} Queue;

typedef struct {
    Launch *launch;
    jmp_buf on_fault;
    uint32_t number;  // of the running program, from 1
    uint32_t epoch;   // counts the barriers
    uint32_t **global_uses;  // for each byte of each region
    uint8_t *shared;
    uint32_t *shared_writes, *shared_reads;  // for each byte, the stamp of the last access
    int32_t *matrix_readers;                 // for each 16 bytes, the `wgmma`s that still read them
} Program;

struct Warp {
    Program *program;
    Row *rows;
    int index;
    int32_t pc;
    bool has_diverged;
    int32_t lane_pcs[LANES];  // only while it has diverged
    Row group;                // 1 for the lanes at `pc`
    Row active;               // 1 for those of them that pass the instruction's guard
    Queue copies, matrix_reads;
};

__attribute__((noreturn, format(printf, 2, 3))) void fault(Warp *warp, const char *format, ...);

Pending *enqueue(Queue *queue, uint32_t address, uint32_t size);
// Finish all but the `num_left` newest groups.
void await_groups(Warp *warp, Queue *queue, uint32_t num_left, void finish(Warp *, const Pending *));

// These check an access, note it, and return its bytes.
const uint8_t *read_global(Warp *warp, uint64_t address, int size, int alignment);
void write_global(Warp *warp, uint64_t address, const void *bytes, int size);
const uint8_t *read_shared(Warp *warp, uint32_t address, int size);
void write_shared(Warp *warp, uint32_t address, const void *bytes, int size);
void start_copy(Warp *warp, uint32_t address, const void *bytes, int size);
void finish_copy(Warp *warp, const Pending *copy);
const uint8_t *start_matrix_read(Warp *warp, uint32_t address);
void finish_matrix_read(Warp *warp, const Pending *read);
