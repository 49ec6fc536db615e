/* Runs a bound plan: our kernels on one OpenMP team, and oneDNN's primitives, without the GIL. */
#include "runtime.h"

#include <math.h>
#include <time.h>

#include "openmp.h"

/* While Python and BLAS work our threads fall asleep, and waking them takes about this many grains.
 */
enum { WORTH_WAKING = 48 };

double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

typedef struct {
    binding *binding;
    char *const *arrays;
    char *arena;
    double *seconds;
    atomic_int faulty_step; /* the one that met a bad index, or -1 */
    atomic_int alarm;       /* the latest that was raised, or -1 */
    int64_t index, length;
} call;

static void locate(const call *c, int step, char **pointers) {
    for (int i = 0; i < c->binding->plan->steps[step].operand_count; i++)
        pointers[i] = address(c->binding->jobs[step].operands[i], c->arrays, c->arena);
}

static int is_due(call *c, int step) {
    return !c->binding->plan->steps[step].guarded || c->alarm == c->binding->jobs[step].alarm;
}

/* Two cursors, used in turn, so that one is reset while the other is in use. */
typedef struct {
    _Alignas(64) atomic_llong taken[2];
} share;

/* Each thread works through its own share of a step's tasks, then helps the others. */
static void share_out(const job *j, char *const *pointers, worker *w, int me, int team,
                      share *shares, int cursor) {
    for (int turn = 0; turn < team; turn++) {
        int owner = (me + turn) % team;
        int64_t low = ceil_div(j->tasks * owner, team),
                high = ceil_div(j->tasks * (owner + 1), team), task;
        while ((task = low + atomic_fetch_add(&shares[owner].taken[cursor], 1)) < high)
            j->kernel->task(j->params, pointers, task, w);
    }
    atomic_store(&shares[me].taken[!cursor], 0);
}

/* The first thread does the steps of one task by itself, with no barriers between them. After a
 * fault the threads skip their tasks, but still meet at every barrier. */
static void work(call *c, int first, int end, int me, int team, share *shares,
                 atomic_llong *arrived) {
    const binding *b = c->binding;
    worker w = {c->arena + b->scratch_offset + me * b->scratch_bytes};
    char *pointers[MAX_OPERANDS];
    for (int64_t i = first, barriers = 0, shared = 0; i < end; i++) {
        const job *j = &b->jobs[i];
        int alone = team == 1 || j->tasks == 1, none = -1;
        if (atomic_load_explicit(&c->faulty_step, memory_order_relaxed) < 0 && !(alone && me) &&
            is_due(c, i)) {
            locate(c, i, pointers);
            if ((w.together = j->together && j->tasks <= team)) {
                if (me < j->tasks) j->kernel->task(j->params, pointers, me, &w);
            } else if (!alone) share_out(j, pointers, &w, me, team, shares, shared++ & 1);
            else
                for (int64_t task = 0; task < j->tasks; task++)
                    j->kernel->task(j->params, pointers, task, &w);
            if (w.alarmed) c->alarm = j->alarm;
            w.alarmed = 0;
            if (w.faulted && atomic_compare_exchange_strong(&c->faulty_step, &none, i))
                c->index = w.index, c->length = w.length;
        }
        double *time = c->seconds ? c->seconds + i : NULL;
        /* The last to arrive notes the time, since another may have lost its core by then. */
        int meets = !alone || (team > 1 && i + 1 < end && j[1].tasks > 1);
        if ((meets ? wait_for(arrived, ++barriers * team) : !me) && time) *time = now();
    }
}

static void run_kernels(call *c, int first, int end, int team) {
    if (team == 1) {
        work(c, first, end, 0, 1, NULL, NULL);
        return;
    }
    share shares[team];
    atomic_llong arrived = 0;
    for (int i = 0; i < team; i++) {
        atomic_init(&shares[i].taken[0], 0);
        atomic_init(&shares[i].taken[1], 0);
    }
#pragma omp parallel num_threads(team)
    work(c, first, end, omp_get_thread_num(), omp_get_num_threads(), shares, &arrived);
}

/* Each of these returns oneDNN's status. They need no GIL. */
static int run_onednn(call *c, int number, char *scratchpad) {
    const binding *b = c->binding;
    const plan *p = b->plan;
    const step *s = &p->steps[number];
    const operand *o = &p->operands[s->operands];
    onednn_params *params = (onednn_params *)b->jobs[number].params;
    const int watched = !s->guarded && number + 1 < p->step_count && s[1].guarded;
    char *pointers[MAX_OPERANDS];
    int status = 0;
    locate(c, number, pointers);
    pointers[s->operand_count] = scratchpad;
    if (watched) met_invalid(params->threads);
    for (int64_t left = s->batched ? b->numbers[p->lists[o->axes]] : 1; left && !status; left--) {
        status = run_primitive(params, pointers);
        for (int i = 0; s->batched >> i; i++)
            if (s->batched >> i & 1)
                pointers[i] += b->numbers[p->lists[o[i].axes + o[i].ndim]] * o[i].itemsize;
    }
    if (watched && met_invalid(params->threads)) c->alarm = b->jobs[number].alarm;
    return status;
}

static int needs_python(call *c, int number) {
    const step *s = &c->binding->plan->steps[number];
    return s->kernel == K_HOST || (s->kernel == K_ONEDNN && s->guarded && is_due(c, number));
}

/* Runs steps up to the next one that needs Python, or to a failure. */
static int run_compiled(call *c, int *next) {
    const binding *b = c->binding;
    const plan *p = b->plan;
    int status = 0, first, end;
    for (first = *next; first < p->step_count && !status && c->faulty_step < 0; first = end) {
        if (needs_python(c, first)) break;
        int team = 1;
        double start = c->seconds ? now() : 0;
        int64_t shared = 0;
        for (end = first; end < p->step_count && b->jobs[end].kernel; end++)
            if (b->jobs[end].tasks > 1) shared += b->jobs[end].grains ?: WORTH_WAKING;
        int awake = !b->calls_python || (first && p->steps[first - 1].kernel == K_ONEDNN);
        if (shared >= (awake ? 1 : WORTH_WAKING)) team = b->team;
        if (!is_due(c, first)) {
            end = first + 1;
            if (c->seconds) c->seconds[first] = start;
        } else if (end > first) {
            run_kernels(c, first, end, team);
        } else {
            status = run_onednn(c, end++, c->arena + b->scratch_offset);
            if (c->seconds) c->seconds[first] = now();
        }
        for (int i = end - 1; c->seconds && i >= first; i--) /* from end times to durations */
            c->seconds[i] = fmax(0, c->seconds[i] - (i > first ? c->seconds[i - 1] : start));
    }
    *next = first;
    return status;
}

/* Most calls never need a guard's primitive, so it is made late, and has no room in the arena. */
static int run_guarded_primitive(call *c, int step) {
    job *j = &c->binding->jobs[step];
    if (!j->params && choose_primitive(c->binding, &c->binding->plan->steps[step], j) <= 0)
        return j->params = NULL, -1;
    char *scratchpad = malloc(((const onednn_params *)j->params)->scratchpad_bytes + 64);
    PyThreadState *state = PyEval_SaveThread();
    int status = scratchpad ? run_onednn(c, step, (char *)round_up((intptr_t)scratchpad, 64)) : 1;
    PyEval_RestoreThread(state);
    free(scratchpad);
    return status;
}

static int run_steps(call *c, host *h, char **arrays) {
    const binding *b = c->binding;
    for (int next = 0; next < b->plan->step_count;) {
        int status = 0;
        if (needs_python(c, next)) {
            double start = c->seconds ? now() : 0;
            if (b->plan->steps[next].guarded) status = run_guarded_primitive(c, next);
            else run_in_python(h, b, next, arrays, c->arena);
            if (c->seconds) c->seconds[next] = now() - start;
            if (PyErr_Occurred()) return -1;
            next++;
        } else {
            PyThreadState *state = b->brief ? NULL : PyEval_SaveThread();
            status = run_compiled(c, &next);
            if (state) PyEval_RestoreThread(state);
        }
        if (status == 1) PyErr_SetString(PyExc_MemoryError, "oneDNN ran out of memory");
        else if (status)
            PyErr_SetString(PyExc_RuntimeError,
                            "oneDNN failed to run a primitive that it had accepted");
        else if (c->faulty_step >= 0) raise_bad_index(c->index, c->length, c->faulty_step);
        if (PyErr_Occurred()) return -1; /* one of SciPy's loops may have set it, too */
    }
    return 0;
}

int execute(binding *b, char **arrays, PyObject *objects, char *arena, double *seconds) {
    call c = {b, arrays, (char *)(((uintptr_t)arena + 63) & ~(uintptr_t)63), seconds, -1, -1};
    host h = {objects};
    int status = run_steps(&c, &h, arrays);
    Py_XDECREF(h.run);
    return status;
}
