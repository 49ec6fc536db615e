/* Runs a bound plan in turns: our kernels and oneDNN's primitives without the GIL, and Python. */
#include "call.h"

#include <math.h>
#include <time.h>

#include "openmp.h"

/* While Python and BLAS work our threads fall asleep, and waking them takes about this many grains.
 */
enum { WORTH_WAKING = 48 };
/* Seconds after which a call gives up its team, between steps, so that others get a turn. */
static const double TURN = 0.02;

double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

/* Returns oneDNN's status. */
static int run_onednn(call *c, int number) {
    const binding *b = c->binding;
    const plan *p = b->plan;
    const step *s = &p->steps[number];
    const operand *o = &p->operands[s->operands];
    onednn_params *params = (onednn_params *)b->jobs[number].params;
    const int watched = !s->guarded && number + 1 < p->step_count && s[1].guarded;
    char *pointers[MAX_OPERANDS];
    int status = 0;
    locate(c, number, pointers);
    pointers[s->operand_count] = c->scratchpad;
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

static int primitive_threads(const binding *b, int number) {
    return ((const onednn_params *)b->jobs[number].params)->threads;
}

/* Runs a primitive, or the kernels that follow each other, from the next step on. */
static void run_stretch(call *c, int team) {
    const binding *b = c->binding;
    const int first = c->next, due = is_due(c, first);
    const double start = c->seconds ? now() : 0;
    int end = first, shares = 0;
    for (; due && end < b->plan->step_count && b->jobs[end].kernel; end++)
        shares |= b->jobs[end].tasks > 1;
    if (end > first) {
        run_kernels(c, first, end, shares ? least(team, b->team) : 1);
    } else {
        if (due) c->status = run_onednn(c, first);
        if (c->seconds) c->seconds[first] = now();
        end++;
        if (is_late(c)) c->pause = end;
    }
    c->next = least(end, c->pause);
    for (int i = c->next - 1; c->seconds && i >= first; i--) /* from end times to durations */
        c->seconds[i] = fmax(0, c->seconds[i] - (i > first ? c->seconds[i - 1] : start));
}

static int can_go_on(call *c) {
    return c->next < c->pause && !c->status && c->faulty_step < 0 && !needs_python(c, c->next);
}

/* Gives each thread of the team its mode, and leaves the old one there. Says whether any differed.
 */
static int exchange_modes(float_mode *modes, int team) {
    int differed = 0;
#pragma omp parallel num_threads(team) reduction(| : differed)
    {
        float_mode *slot = &modes[omp_get_thread_num()], given = *slot;
        differed = (*slot = swap_float_mode(given)) != given;
    }
    return differed;
}

/* oneDNN starts its own parallel regions, so its threads get the caller's mode beforehand. They may
 * be PyTorch's too, so they get their own back. */
static void take_turn(void *argument, int team) {
    call *c = argument;
    float_mode modes[c->onednn_team];
    for (int i = 0; i < c->onednn_team; i++) modes[i] = get_float_mode();
    const int lent = c->onednn_team > 1 && exchange_modes(modes, c->onednn_team);
    c->deadline = c->binding->brief ? 0 : now() + TURN;
    do run_stretch(c, team);
    while (can_go_on(c));
    if (lent) exchange_modes(modes, c->onednn_team);
}

/* One turn at the steps before `end`, with a team if those up to the next in Python pay for one. */
static void run_turn(call *c, int end) {
    const binding *b = c->binding;
    const step *steps = b->plan->steps;
    int64_t shared = 0;
    c->pause = end;
    c->onednn_team = 1;
    for (int i = c->next; !b->brief && i < end && steps[i].kernel != K_HOST; i++)
        if (b->jobs[i].kernel)
            shared += b->jobs[i].tasks > 1 ? b->jobs[i].grains ?: WORTH_WAKING : 0;
        else if (b->jobs[i].params) c->onednn_team = most(c->onednn_team, primitive_threads(b, i));
    const int needed = c->onednn_team > 1;
    if (!needed && (b->team == 1 || shared < (b->calls_python ? WORTH_WAKING : 1))) take_turn(c, 1);
    else if (!with_team(b->plan->threads, needed, take_turn, c)) {
        c->lacked_threads = 1;
        if (needed) c->status = NO_THREADS;
    }
}

static void run_compiled(call *c) {
    const binding *b = c->binding;
    PyThreadState *state = b->brief ? NULL : PyEval_SaveThread();
    c->scratchpad = c->arena + b->scratch_offset;
    do {
        run_turn(c, b->plan->step_count);
        c->pause = b->plan->step_count;
    } while (can_go_on(c) && !is_time_to_heed());
    if (state) PyEval_RestoreThread(state);
}

/* Most calls never need a guard's primitive, so it is made late, and has no room in the arena. */
static void run_guarded_primitive(call *c) {
    job *j = &c->binding->jobs[c->next];
    if (!j->params && choose_primitive(c->binding, &c->binding->plan->steps[c->next], j) <= 0) {
        j->params = NULL, c->status = -1;
        return;
    }
    char *memory = malloc(((const onednn_params *)j->params)->scratchpad_bytes + 64);
    c->scratchpad = (char *)round_up((intptr_t)memory, 64);
    PyThreadState *state = PyEval_SaveThread();
    if (memory) run_turn(c, c->next + 1);
    else c->status = OUT_OF_MEMORY;
    PyEval_RestoreThread(state);
    free(memory);
}

static void raise_failure(const call *c) {
    if (c->status == NO_THREADS)
        PyErr_Format(PyExc_MemoryError,
                     "no room to start oneDNN's %d threads; ask for fewer, with set_num_threads "
                     "or intra_op_num_threads",
                     c->binding->plan->threads);
    else if (c->status == OUT_OF_MEMORY)
        PyErr_SetString(PyExc_MemoryError, "oneDNN ran out of memory");
    else if (c->status)
        PyErr_SetString(PyExc_RuntimeError,
                        "oneDNN failed to run a primitive that it had accepted");
    else if (c->faulty_step >= 0) raise_bad_index(c->index, c->length, c->faulty_step);
}

static int run_steps(call *c, host *h, char **arrays) {
    const plan *p = c->binding->plan;
    while (c->next < p->step_count) {
        if (!needs_python(c, c->next)) run_compiled(c);
        else if (p->steps[c->next].guarded) run_guarded_primitive(c);
        else {
            double start = c->seconds ? now() : 0;
            run_in_python(h, c->binding, c->next, arrays, c->arena);
            if (c->seconds) c->seconds[c->next] = now() - start;
            c->next++;
        }
        if (!PyErr_Occurred()) raise_failure(c); /* one of SciPy's loops may have set one, too */
        if (PyErr_Occurred() || (c->next < p->step_count && heed_requests())) return -1;
    }
    if (!c->lacked_threads) return 0;
    return PyErr_WarnFormat(PyExc_RuntimeWarning, 1,
                            "no room to start %d threads, so onednn_ops ran on one", p->threads);
}

int execute(binding *b, char **arrays, PyObject *objects, char *arena, double *seconds) {
    call c = {b, arrays, (char *)(((uintptr_t)arena + 63) & ~(uintptr_t)63), seconds, -1, -1};
    host h = {objects};
    int status = run_steps(&c, &h, arrays);
    Py_XDECREF(h.run);
    return status;
}
