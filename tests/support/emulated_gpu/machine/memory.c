// Checks each access to memory: its bounds, its alignment, and that it races with no other.
//
// Programs and warps run one after another, so a race shows as two accesses with nothing between them that
// would order them on a GPU. A write that leaves the bytes as they are races only with a later change.
#include <stdlib.h>

#include "machine.h"

// A byte of global memory records twice the number of the program that used it, plus one if it was changed.
#define SEVERAL_READERS (UINT32_MAX - 1)

static uint32_t *global_uses(Warp *warp, uint64_t address, int size, int alignment) {
    const Launch *launch = warp->program->launch;
    if (address & (alignment - 1)) fault(warp, "a misaligned access to global memory");
    for (int index = 0; index < launch->num_regions; index++) {
        Region region = launch->regions[index];
        if (region.start <= address && address < region.end && size <= region.end - address)
            return warp->program->global_uses[index] + (address - region.start);
    }
    fault(warp, "an access out of bounds of the kernel's tensors");
}

static void programs_race(Warp *warp, uint64_t address) {
    const Launch *launch = warp->program->launch;
    for (int index = 0; index < launch->num_scratch; index++)
        if (launch->scratch[index].start <= address && address < launch->scratch[index].end) return;
    fault(warp, "a race: two programs use a byte of global memory, and one changes it");
}

// Note that this program relies on these bytes. Return whether another has changed one of them.
static bool note_global_read(Warp *warp, uint32_t *uses, int size) {
    uint32_t own = 2 * warp->program->number, races = 0;
    for (int byte = 0; byte < size; byte++) {
        uint32_t use = uses[byte], is_changed = use & 1;
        races |= is_changed & (use != own + 1);
        uses[byte] = is_changed ? use : (use == 0) | (use == own) ? own : SEVERAL_READERS;
    }
    return races;
}

const uint8_t *read_global(Warp *warp, uint64_t address, int size, int alignment) {
    if (note_global_read(warp, global_uses(warp, address, size, alignment), size)) programs_race(warp, address);
    return (const uint8_t *)address;
}

void write_global(Warp *warp, uint64_t address, const void *bytes, int size) {
    uint32_t *uses = global_uses(warp, address, size, size);
    if (memcmp((void *)address, bytes, size) == 0) {
        note_global_read(warp, uses, size);
        return;
    }
    uint32_t own = 2 * warp->program->number + 1, races = 0;
    for (int byte = 0; byte < size; byte++) {
        races |= (uses[byte] != 0) & ((uses[byte] | 1) != own);
        uses[byte] = own;
    }
    if (races) programs_race(warp, address);
    memcpy((void *)address, bytes, size);
}

// A byte of shared memory records the stamps of its last read and write: the epoch, and the warp.
#define WARP_BITS 6
#define SEVERAL_WARPS ((1 << WARP_BITS) - 1)
#define IN_FLIGHT UINT32_MAX  // a copy to it has not been waited for

static inline uint32_t own_stamp(const Warp *warp) { return warp->program->epoch << WARP_BITS | warp->index; }

// Return whether `stamp` is another warp's, with no barrier since.
static inline uint32_t is_unordered(uint32_t stamp, uint32_t own) {
    return (stamp >> WARP_BITS == own >> WARP_BITS) & (stamp != own);
}

static inline void check_shared_bounds(Warp *warp, uint32_t address, int size) {
    if (address & (size - 1)) fault(warp, "a misaligned access to shared memory");
    if (address < SHARED_BASE || address > SHARED_BASE + warp->program->launch->shared_bytes - size)
        fault(warp, "an access out of bounds of shared memory");
}

static inline void note_read(Warp *warp, uint32_t address, int size) {
    uint32_t *reads = warp->program->shared_reads + address, own = own_stamp(warp);
    for (int byte = 0; byte < size; byte++) reads[byte] = is_unordered(reads[byte], own) ? own | SEVERAL_WARPS : own;
}

static inline void check_readable(Warp *warp, uint32_t address, int size) {
    check_shared_bounds(warp, address, size);
    uint32_t *writes = warp->program->shared_writes + address, own = own_stamp(warp);
    uint32_t is_in_flight = 0, races = 0;
    for (int byte = 0; byte < size; byte++) {
        is_in_flight |= writes[byte] == IN_FLIGHT;
        races |= is_unordered(writes[byte], own);
    }
    if (is_in_flight) fault(warp, "a race: shared memory is read before the wait for its copy");
    if (races) fault(warp, "a race: shared memory is read after another warp's write, with no barrier");
}

static inline void note_write(Warp *warp, uint32_t address, int size, bool is_change, uint32_t stamp) {
    Program *program = warp->program;
    uint32_t *writes = program->shared_writes + address, *reads = program->shared_reads + address;
    uint32_t own = own_stamp(warp), races = 0;
    for (int byte = 0; byte < size; byte++) {
        races |= is_unordered(writes[byte], own) | is_unordered(reads[byte], own);
        writes[byte] = stamp;
    }
    if (is_change && races) fault(warp, "a race: shared memory is changed after another warp's use, with no barrier");
    if (is_change && program->matrix_readers[address / 16])
        fault(warp, "a race: shared memory is changed before the wait for the wgmma that reads it");
}

const uint8_t *read_shared(Warp *warp, uint32_t address, int size) {
    check_readable(warp, address, size);
    note_read(warp, address, size);
    return warp->program->shared + address;
}

void write_shared(Warp *warp, uint32_t address, const void *bytes, int size) {
    check_shared_bounds(warp, address, size);
    uint8_t *target = warp->program->shared + address;
    note_write(warp, address, size, memcmp(target, bytes, size) != 0, own_stamp(warp));
    memcpy(target, bytes, size);
}

// A copy lands as late as it may, at the wait. It may land at once, so it counts as a write at its start too.
void start_copy(Warp *warp, uint32_t address, const void *bytes, int size) {
    check_shared_bounds(warp, address, size);
    note_write(warp, address, size, memcmp(warp->program->shared + address, bytes, size) != 0, IN_FLIGHT);
    memcpy(enqueue(&warp->copies, address, size)->bytes, bytes, size);
}

void finish_copy(Warp *warp, const Pending *copy) { write_shared(warp, copy->address, copy->bytes, copy->size); }

// A `wgmma` reads 16 bytes at any time from its start to the wait for it.
const uint8_t *start_matrix_read(Warp *warp, uint32_t address) {
    check_readable(warp, address, 16);
    warp->program->matrix_readers[address / 16]++;
    enqueue(&warp->matrix_reads, address, 16);
    return warp->program->shared + address;
}

void finish_matrix_read(Warp *warp, const Pending *read) {
    warp->program->matrix_readers[read->address / 16]--;
    note_read(warp, read->address, 16);
}

Pending *enqueue(Queue *queue, uint32_t address, uint32_t size) {
    if (queue->count == queue->capacity) {
        queue->capacity = 2 * queue->capacity + 256;
        queue->items = realloc(queue->items, queue->capacity * sizeof(Pending));
    }
    Pending *item = &queue->items[queue->count++];
    item->group = queue->num_groups;
    item->address = address;
    item->size = size;
    return item;
}

void await_groups(Warp *warp, Queue *queue, uint32_t num_left, void finish(Warp *, const Pending *)) {
    uint32_t num_done = 0;
    while (num_done < queue->count && queue->items[num_done].group + num_left < queue->num_groups)
        finish(warp, &queue->items[num_done++]);
    queue->count -= num_done;
    memmove(queue->items, queue->items + num_done, queue->count * sizeof(Pending));
}
