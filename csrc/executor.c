/* Runs a plan: oneDNN primitives and our kernels, on one OpenMP team, without the GIL. */
#include <Python.h>
#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "kernel.h"

#ifdef _OPENMP
#include <omp.h>
#else
static int omp_get_thread_num(void) { return 0; }
static int omp_get_num_threads(void) { return 1; }
static int omp_get_max_threads(void) { return 1; }
static int omp_get_thread_limit(void) { return 1; }
static void omp_set_num_threads(int n) { (void)n; }
static void omp_set_dynamic(int on) { (void)on; }
#endif

static kernel_fn *const *kernels = ops_portable_kernels;

int ops_wide;

int ops_select(int highest) {
    kernels = ops_portable_kernels, ops_wide = 0;
#ifdef __x86_64__
    if (highest >= 1 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        kernels = ops_avx2_kernels;
        ops_wide = highest >= 2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    }
#endif
    return (kernels != ops_portable_kernels) + ops_wide;
}

int ops_default_threads(void) { return omp_get_max_threads(); }
int ops_thread_limit(void) { return omp_get_thread_limit(); }

/* oneDNN leaves work undone if its team is smaller than it asked for, hence no dynamic teams. */
int ops_swap_threads(int threads) {
    int previous = omp_get_max_threads();
    omp_set_dynamic(0);
    omp_set_num_threads(threads);
    return previous;
}

/* Weak, because the copy of libgomp that another package loaded first may be too old for it. */
#if defined(_OPENMP) && defined(__linux__)
#pragma weak omp_pause_resource_all
void ops_stop_workers(void) {
    if (omp_pause_resource_all) omp_pause_resource_all(omp_pause_soft);
}
#else
void ops_stop_workers(void) {}
#endif

/* NumPy's ABI puts the data pointer first. Reading it here costs nothing, where the buffer
 * protocol costs a microsecond a call and rejects bf16. */
uintptr_t ops_array_data(uintptr_t array) { return *(uintptr_t *)(array + sizeof(PyObject)); }

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

typedef struct {
    const plan *plan;
    const uintptr_t *arrays;
    uintptr_t arena;
    double *seconds;
} call;

static void resolve(const call *c, const step *s, char **pointers) {
    for (int i = 0; i < s->count; i++) {
        int64_t slot = s->operands[i].slot;
        uintptr_t base = slot < 0 ? 0 : slot ? ops_array_data(c->arrays[slot - 1]) : c->arena;
        pointers[i] = (char *)(base + s->operands[i].offset);
    }
}

typedef struct {
    int id;
    void *memory;
} exec_arg;

static struct {
    void *engine;
    int (*stream_create)(void **, void *, unsigned);
    int (*stream_destroy)(void *);
    int (*memory_create)(void **, const void *, void *, void *);
    int (*memory_destroy)(void *);
    int (*execute)(const void *, void *, int, const exec_arg *);
    int (*set_data)(void *, void *);
} dnnl;

void ops_bind_onednn(void *engine, void **functions) {
    dnnl.engine = engine;
    dnnl.stream_create = functions[0];
    dnnl.stream_destroy = functions[1];
    dnnl.memory_create = functions[2];
    dnnl.memory_destroy = functions[3];
    dnnl.execute = functions[4];
    dnnl.set_data = functions[5];
}

typedef struct {
    void *stream;
    int count;
    exec_arg args[MAX_OPERANDS];
} binding;

static void unbind(binding *b) {
    if (!b) return;
    while (b->count--) dnnl.memory_destroy(b->args[b->count].memory);
    if (b->stream) dnnl.stream_destroy(b->stream);
    free(b);
}

void ops_release(onednn_params *p) { unbind(p->spare); }

/* A call takes the spare binding or makes its own, and has its own scratchpad in the arena, so
 * threads can share a primitive. */
static int run_primitive(const call *c, const step *s) {
    onednn_params *p = (onednn_params *)s->params;
    char *pointers[MAX_OPERANDS];
    resolve(c, s, pointers);
    binding *b = __atomic_exchange_n(&p->spare, NULL, __ATOMIC_ACQ_REL);
    if (!b && !(b = calloc(1, sizeof *b))) return OUT_OF_MEMORY;
    int error = b->stream ? 0 : dnnl.stream_create(&b->stream, dnnl.engine, 1);
    for (int i = 0; i < s->count && !error; i++) {
        exec_arg *arg = &b->args[i];
        arg->id = p->ids[i];
        error = i < b->count ? dnnl.set_data(arg->memory, pointers[i])
                             : dnnl.memory_create(&arg->memory, p->descriptors[i], dnnl.engine, pointers[i]);
        b->count += i == b->count && !error;
    }
    if (!error) {
        int previous = ops_swap_threads((int)s->tasks);
        error = dnnl.execute(p->primitive, b->stream, s->count, b->args);
        omp_set_num_threads(previous);
    }
    unbind(__atomic_exchange_n(&p->spare, b, __ATOMIC_ACQ_REL));
    return error == 0 ? OK : error == 1 ? OUT_OF_MEMORY : ONEDNN_FAILED;
}

/* Two cursors, for even and odd steps, so that one is reset while the other is in use. */
typedef struct {
    _Alignas(64) atomic_llong taken[2];
} share;

/* OpenMP's barrier sleeps after a short spin, and waking costs more than many steps take.
 * The last thread to arrive notes the time, since another may have lost its core by then. */
static void wait_for(atomic_llong *arrived, int64_t count, double *time) {
    if (atomic_fetch_add(arrived, 1) == count - 1 && time) *time = now();
    for (int spins = 0; atomic_load_explicit(arrived, memory_order_acquire) < count; spins++) {
        if (spins > 2000) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

/* Each thread works through its own share of a step's tasks, then helps the others. */
static void work(const call *c, int64_t first, int64_t end, int me, int team, share *shares,
                 atomic_llong *arrived) {
    const plan *p = c->plan;
    char *scratch = (char *)(c->arena + p->scratch_offset + me * p->scratch_bytes);
    char *pointers[MAX_OPERANDS];
    for (int64_t i = first; i < end; i++) {
        const step *s = &p->steps[i];
        resolve(c, s, pointers);
        for (int turn = 0; turn < team; turn++) {
            int owner = (me + turn) % team;
            int64_t low = (s->tasks * owner + team - 1) / team, task;
            int64_t high = (s->tasks * (owner + 1) + team - 1) / team;
            while ((task = low + atomic_fetch_add(&shares[owner].taken[i & 1], 1)) < high)
                kernels[s->kernel](s->params, pointers, task, scratch);
        }
        atomic_store(&shares[me].taken[~i & 1], 0);
        wait_for(arrived, (i - first + 1) * team, c->seconds ? c->seconds + i : NULL);
    }
}

static void run_kernels(const call *c, int64_t first, int64_t end, int team) {
    share shares[team];
    atomic_llong arrived = 0;
    for (int i = 0; i < team; i++) {
        atomic_init(&shares[i].taken[0], 0);
        atomic_init(&shares[i].taken[1], 0);
    }
    if (team == 1) {
        work(c, first, end, 0, 1, shares, &arrived);
        return;
    }
#pragma omp parallel num_threads(team)
    work(c, first, end, omp_get_thread_num(), omp_get_num_threads(), shares, &arrived);
}

int ops_run(const plan *p, const uintptr_t *arrays, uintptr_t arena, double *seconds) {
    for (int64_t i = 0; i < p->arrays; i++)
        if (p->alignment_masks[i] && ops_array_data(arrays[i]) & p->alignment_masks[i])
            return MISALIGNED;
    void *owned = NULL;
    if (!arena && p->arena_bytes && !(owned = malloc(p->arena_bytes))) return OUT_OF_MEMORY;
    /* arena_bytes leaves room for this rounding. */
    call c = {p, arrays, ((arena ? arena : (uintptr_t)owned) + 63) & ~(uintptr_t)63, seconds};
    int status = OK;
    for (int64_t first = 0, end; first < p->length && status == OK; first = end) {
        int64_t tasks = 1;
        double start = seconds ? now() : 0;
        for (end = first; end < p->length && p->steps[end].kernel != K_ONEDNN; end++)
            if (p->steps[end].tasks > tasks) tasks = p->steps[end].tasks;
        if (end > first) {
            /* Always the whole team: libgomp ends and restarts threads when its size changes. */
            run_kernels(&c, first, end, tasks > 1 ? p->threads : 1);
        } else {
            status = run_primitive(&c, &p->steps[end++]);
            if (seconds) seconds[first] = now();
        }
        for (int64_t i = end - 1; seconds && i >= first; i--) /* from end times to durations */
            seconds[i] = fmax(0, seconds[i] - (i > first ? seconds[i - 1] : start));
    }
    free(owned);
    return status;
}
