/* One run of a bound plan, as executor.c and crew.c share it. None of this needs the GIL. */
#pragma once
#include "runtime.h"

typedef struct {
    binding *binding;
    char *const *arrays;
    char *arena;
    double *seconds;
    atomic_int faulty_step; /* the one that met a bad index, or -1 */
    atomic_int alarm;       /* the latest that was raised, or -1 */
    int64_t index, length;
    int next, status; /* the step to run, and how oneDNN's latest primitive went */
    int lacked_threads;
    /* These are for one turn. */
    double deadline;
    atomic_int pause; /* the step before which it ends, once that is known */
    int onednn_team;  /* the threads that its primitives take */
    char *scratchpad;
} call;

static inline void locate(const call *c, int step, char **pointers) {
    for (int i = 0; i < c->binding->plan->steps[step].operand_count; i++)
        pointers[i] = address(c->binding->jobs[step].operands[i], c->arrays, c->arena);
}

static inline int is_due(call *c, int step) {
    return !c->binding->plan->steps[step].guarded || c->alarm == c->binding->jobs[step].alarm;
}

static inline int is_late(const call *c) { return !c->binding->brief && now() > c->deadline; }

/* crew.c. Runs the kernels of the steps from `first` to `end`, or to the pause if one comes. */
void run_kernels(call *c, int first, int end, int team);
