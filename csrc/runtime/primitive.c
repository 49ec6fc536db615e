/* Runs a oneDNN primitive, through functions that were looked up when the library loaded. */
#include "runtime.h"

#include <fenv.h>

#include "openmp.h"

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
} arguments;

static void destroy(arguments *b) {
    if (!b) return;
    while (b->count--) dnnl.memory_destroy(b->args[b->count].memory);
    if (b->stream) dnnl.stream_destroy(b->stream);
    free(b);
}

void ops_release_primitive(onednn_params *p) { destroy(p->spare); }

/* A call takes the spare arguments or makes its own, and has its own scratchpad in the arena, so
 * threads can share a primitive. */
int run_primitive(onednn_params *p, char *const *pointers) {
    arguments *b = __atomic_exchange_n(&p->spare, NULL, __ATOMIC_ACQ_REL);
    if (!b && !(b = calloc(1, sizeof *b))) return OUT_OF_MEMORY;
    int error = b->stream ? 0 : dnnl.stream_create(&b->stream, dnnl.engine, 1);
    for (int i = 0; i < p->count && !error; i++) {
        exec_arg *arg = &b->args[i];
        arg->id = p->ids[i];
        error = i < b->count
                    ? dnnl.set_data(arg->memory, pointers[i])
                    : dnnl.memory_create(&arg->memory, p->descriptors[i], dnnl.engine, pointers[i]);
        b->count += i == b->count && !error;
    }
    if (!error) {
        int previous = ops_swap_threads(p->threads);
        error = dnnl.execute(p->primitive, b->stream, p->count, b->args);
        omp_set_num_threads(previous);
    }
    destroy(__atomic_exchange_n(&p->spare, b, __ATOMIC_ACQ_REL));
    return error;
}

int met_invalid(int threads) {
    int met = 0;
#pragma omp parallel num_threads(threads) reduction(| : met)
    if ((met = fetestexcept(FE_INVALID))) feclearexcept(FE_INVALID);
    return met;
}
