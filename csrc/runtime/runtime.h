/* What the parts of the runtime share. A function that returns -1 or null has set a Python error.
 * All need the GIL, unless they say otherwise. */
#pragma once
#ifndef Py_LIMITED_API
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL ops_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "../kernels/shapes.h"
#include "api.h"
#include "float_mode.h"

/* Slots are as in `buffer`. */
typedef struct {
    int64_t slot, offset;
} location;

static inline char *address(location at, char *const *arrays, char *arena) {
    char *base = at.slot < 0 ? NULL : at.slot ? arrays[at.slot - 1] : arena;
    return (char *)((uintptr_t)base + at.offset);
}

/* A step, ready to run. */
typedef struct {
    const kernel *kernel; /* null for Python and oneDNN */
    const void *params;
    int64_t tasks, grains;
    int together;
    int alarm; /* names the run of guarded steps that it is in, or that comes next */
    location *operands;
    int64_t *sizes;
} job;

/* A plan at one set of sizes. */
typedef struct {
    const plan *plan;
    int valid, team;
    int calls_python;
    int brief; /* it is over sooner than the GIL could be handed on */
    int64_t arena_bytes, scratch_offset, scratch_bytes;
    int64_t *numbers, *offsets;
    job *jobs;
    PyObject *primitives; /* keeps alive what the jobs point to */
} binding;

/* binding.c. `take_binding` gives 1 and a binding, to be put back; or 0 if a guard fails. With no
 * `inputs` the plan must have no readings. */
extern const kernel *const *ops_kernels;
int take_binding(plan *plan, PyObject *inputs, binding **taken);
void put_back(plan *plan, binding *b);
/* Gives 1, or 0 if oneDNN refuses these sizes. A guarded step's is not chosen until it is needed.
 */
int choose_primitive(binding *b, const step *s, job *j);
PyObject *sizes_tuple(const step *s, const job *j);
/* An array like the operand: a view of `data`, or a new one if that is null. */
PyObject *array_of(const binding *b, const operand *o, char *data);

/* executor.c. `arrays` has each slot's address, and `objects` is a list of what owns them, where
 * the plan calls Python. `seconds`, unless null, receives each step's time. */
int execute(binding *b, char **arrays, PyObject *objects, char *arena, double *seconds);
double now(void);

/* teams.c. Has `work(argument, threads)` called on a thread that may start teams of `size`. Unless
 * such a team is `needed`, it may be called here instead, to work alone. It needs no GIL, and
 * returns 0 if threads could not be started. */
int with_team(int size, int needed, void (*work)(void *, int), void *argument);

/* primitive.c. It needs no GIL, and returns oneDNN's status. */
enum { OUT_OF_MEMORY = 1, NO_THREADS = -2 /* this one is ours */ };
int run_primitive(onednn_params *p, char *const *pointers);
/* Whether any thread of the team has met an invalid operation since it was last asked. */
int met_invalid(int threads);

/* host.c */
typedef struct {
    PyObject *objects, *run; /* `run` calls a function with floating-point warnings off */
    int oldest;              /* the buffers before this one hold nothing that is yet to be freed */
} host;
/* Whether nothing else can reach an array's memory. */
int is_unshared(PyArrayObject *x);
int run_in_python(host *h, const binding *b, int number, char **arrays, char *arena);

/* module.c */
extern PyObject *ops_diverged, *ops_quiet;
/* Runs signal handlers, and asks whether the call should stop, if that was not done lately. */
int heed_requests(void);
/* Whether `heed_requests` has something to do. It needs no GIL. */
int is_time_to_heed(void);
void raise_bad_index(int64_t index, int64_t length, int step);

/* driver.c */
PyObject *drive(PyObject *module, PyObject *args);
