// Makes a recorded run of kernel calls, with no Python between them. replay.py records them.
//
// Linux's 64-bit ABIs pass integers and floats apart, each in order, and let a function ignore spare ones. So one
// prototype calls every kernel.
#define SIX(x) x, x, x, x, x, x
#define SIX_FROM(array, at) array[at], array[at + 1], array[at + 2], array[at + 3], array[at + 4], array[at + 5]

struct call {
    void (*kernel)(const long, SIX(long), SIX(long), SIX(long), SIX(long), SIX(float));
    long num_rows;  // below 0, the step's
    long words[24];
    float reals[6];
};

void replay(long num_rows, const struct call *calls, long count) {
    for (const struct call *call = calls; call < calls + count; call++)
        call->kernel(call->num_rows < 0 ? num_rows : call->num_rows, SIX_FROM(call->words, 0), SIX_FROM(call->words, 6),
                     SIX_FROM(call->words, 12), SIX_FROM(call->words, 18), SIX_FROM(call->reals, 0));
}
