// Runs a launch: each program in turn, and in it each warp in turn, from one barrier to the next.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "machine.h"

void fault(Warp *warp, const char *format, ...) {
    Launch *launch = warp->program->launch;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(launch->fault, sizeof launch->fault, format, arguments);
    va_end(arguments);
    launch->failed_instruction = warp->pc;
    longjmp(warp->program->on_fault, 1);
}

// Choose the lanes to run next: those at the earliest instruction, unless it has to wait for other lanes.
static void regroup(Warp *warp) {
    const Launch *launch = warp->program->launch;
    int32_t end = launch->num_instructions, best_rank = INT32_MAX;
    EACH_LANE {
        int32_t pc = warp->lane_pcs[lane];
        bool waits = pc == end || launch->code[pc].flow == COLLECTIVE || launch->code[pc].flow == BARRIER;
        int32_t rank = waits ? end + pc : pc;
        if (rank < best_rank) {
            best_rank = rank;
            warp->pc = pc;
        }
    }
    warp->has_diverged = false;
    EACH_LANE {
        warp->group[lane] = warp->lane_pcs[lane] == warp->pc;
        warp->has_diverged |= !warp->group[lane];
    }
}

static int count_active(const Warp *warp) {
    int count = 0;
    EACH_LANE count += warp->active[lane];
    return count;
}

// Send the active lanes to `target`, and the rest of the group to the next instruction.
static void advance(Warp *warp, int32_t target) {
    int32_t next = warp->pc + 1;
    if (!warp->has_diverged && (target == next || count_active(warp) == LANES)) {
        warp->pc = target;
        return;
    }
    EACH_LANE if (warp->group[lane]) warp->lane_pcs[lane] = warp->active[lane] ? target : next;
    regroup(warp);
}

static void apply_guard(Warp *warp, const Instruction *instruction) {
    if (instruction->guard < 0) {
        memcpy(warp->active, warp->group, sizeof(Row));
        return;
    }
    const uint32_t *guard = warp->rows[instruction->guard];
    uint32_t flip = instruction->is_guard_negated;
    EACH_LANE warp->active[lane] = warp->group[lane] & (guard[lane] ^ flip);
}

// Run `warp` to its next barrier and return true, or to its end and return false.
static bool run_warp(Warp *warp) {
    const Launch *launch = warp->program->launch;
    while (warp->pc != launch->num_instructions) {
        const Instruction *instruction = &launch->code[warp->pc];
        const int32_t *operands = launch->operands + instruction->first_operand;
        apply_guard(warp, instruction);
        if (instruction->flow == BRANCH) {
            advance(warp, operands[0]);
            continue;
        }
        int num_active = instruction->flow == PLAIN ? LANES : count_active(warp);
        if (num_active % LANES) fault(warp, "only %d lanes reach an instruction of the whole warp", num_active);
        if (num_active) instruction->run(warp, operands);
        advance(warp, warp->pc + 1);
        if (num_active && instruction->flow == BARRIER) return true;
    }
    return false;
}

static void start_warp(Warp *warp) {
    const int32_t *grid = warp->program->launch->grid;
    uint32_t place = warp->program->number - 1;
    for (int axis = 0; axis < 3; axis++) {
        EACH_LANE warp->rows[CTA_ID + axis][lane] = place % grid[axis];
        place /= grid[axis];
    }
    EACH_LANE {
        warp->rows[TID][lane] = LANES * warp->index + lane;
        warp->rows[LANE_ID][lane] = lane;
        warp->group[lane] = 1;
    }
    warp->pc = 0;
    warp->copies.count = 0;
    warp->matrix_reads.count = 0;
}

static void run_program(Program *program, Warp *warps) {
    int num_warps = program->launch->num_warps;
    size_t shared_end = SHARED_BASE + program->launch->shared_bytes;
    memset(program->shared, POISON, shared_end);
    memset(program->shared_writes, 0, shared_end * sizeof(uint32_t));
    memset(program->shared_reads, 0, shared_end * sizeof(uint32_t));
    memset(program->matrix_readers, 0, (shared_end / 16 + 1) * sizeof(int32_t));
    for (int index = 0; index < num_warps; index++) start_warp(&warps[index]);
    bool is_running = true;
    for (program->epoch = 1; is_running; program->epoch++) {
        is_running = false;
        for (int index = 0; index < num_warps; index++) is_running |= run_warp(&warps[index]);
    }
}

static void allocate(Program *program, Warp *warps) {
    const Launch *launch = program->launch;
    size_t shared_end = SHARED_BASE + launch->shared_bytes;
    program->shared = malloc(shared_end);
    program->shared_writes = malloc(shared_end * sizeof(uint32_t));
    program->shared_reads = malloc(shared_end * sizeof(uint32_t));
    program->matrix_readers = malloc((shared_end / 16 + 1) * sizeof(int32_t));
    program->global_uses = malloc(launch->num_regions * sizeof(uint32_t *));
    for (int index = 0; index < launch->num_regions; index++)
        program->global_uses[index] = calloc(launch->regions[index].end - launch->regions[index].start, sizeof(uint32_t));
    for (int index = 0; index < launch->num_warps; index++) {
        Row *rows = aligned_alloc(sizeof(Row), launch->num_rows * sizeof(Row));
        memset(rows, POISON, launch->num_rows * sizeof(Row));
        memcpy(rows, launch->first_rows, launch->num_first_rows * sizeof(Row));
        warps[index] = (Warp){.program = program, .rows = rows, .index = index};
    }
}

static void release(Program *program, Warp *warps) {
    for (int index = 0; index < program->launch->num_warps; index++) {
        free(warps[index].rows);
        free(warps[index].copies.items);
        free(warps[index].matrix_reads.items);
    }
    for (int index = 0; index < program->launch->num_regions; index++) free(program->global_uses[index]);
    free(program->global_uses);
    free(program->matrix_readers);
    free(program->shared_reads);
    free(program->shared_writes);
    free(program->shared);
}

// Run all programs of `launch`. The first fault stops it, and is described in `launch->fault`.
void run_launch(Launch *launch) {
    Program program = {.launch = launch};
    Warp warps[launch->num_warps];
    uint32_t num_programs = launch->grid[0] * launch->grid[1] * launch->grid[2];
    allocate(&program, warps);
    if (setjmp(program.on_fault) == 0)
        for (program.number = 1; program.number <= num_programs; program.number++) run_program(&program, warps);
    release(&program, warps);
}
