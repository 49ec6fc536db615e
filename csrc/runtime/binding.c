/* Binds a plan to one call: works out its sizes, checks its guards, places its temporaries and
 * prepares its kernels. A call with the sizes of the one before skips all that. */
#include "runtime.h"

enum { LINE = 64, BRIEF_STEPS = 64, BRIEF_ITEMS = 16 * GRAIN };
static const int64_t LARGEST_SIZE = 1LL << 62, LARGEST_BUFFER = 1LL << 48;

static int read_number(const reading *r, PyObject *inputs, int64_t *value) {
    PyArrayObject *x = (PyArrayObject *)PyList_GetItem(inputs, r->input);
    switch (r->source) {
        case READ_SIZE: *value = PyArray_DIM(x, r->index); return 1;
        case READ_STRIDE: *value = PyArray_STRIDE(x, r->index) / PyArray_ITEMSIZE(x); return 1;
        case READ_CONTIGUOUS: *value = PyArray_IS_C_CONTIGUOUS(x); return 1;
    }
    if (r->index >= PyArray_SIZE(x)) return 0;
    char *item = PyArray_BYTES(x) + (PyArray_NDIM(x) ? r->index * PyArray_STRIDE(x, 0) : 0);
    *value = PyArray_ITEMSIZE(x) == 8 ? *(int64_t *)item : *(int32_t *)item;
    return 1;
}

/* Whether the guards hold. */
static int work_out(const plan *p, int64_t *numbers) {
    for (const size_line *line = p->lines; line < p->lines + p->line_count; line++) {
        int64_t a = numbers[line->a], b = numbers[line->b], *result = &numbers[line->result];
        int holds = 1;
        switch (line->opcode) {
            case SIZE_ADD: holds = !__builtin_add_overflow(a, b, result); break;
            case SIZE_MULTIPLY: holds = !__builtin_mul_overflow(a, b, result); break;
            case SIZE_DIVIDE: *result = (holds = b > 0) ? a / b - (a % b < 0) : 0; break;
            case SIZE_MAXIMUM: *result = most(a, b); break;
            case GUARD_EQUAL: holds = a == b; break;
            case GUARD_UNEQUAL: holds = a != b; break;
            default: holds = a >= b;
        }
        if (!holds || *result > LARGEST_SIZE || *result < -LARGEST_SIZE) return 0;
    }
    return 1;
}

/* Gives each temporary the lowest offset that is free while it lives. Returns the total. */
static int64_t place_buffers(const binding *b, int64_t *live) {
    const plan *p = b->plan;
    int64_t total = 0, count = 0; /* `live` lists buffers by offset */
    for (int i = 0; i < p->buffer_count; i++) {
        const buffer *new = &p->buffers[i];
        if (new->slot) continue;
        int64_t bytes = b->numbers[new->bytes], start = 0, kept = 0, place = -1;
        if (bytes >= LARGEST_BUFFER || total >= LARGEST_BUFFER) return LARGEST_SIZE;
        for (int64_t j = 0; j < count; j++) {
            const buffer *old = &p->buffers[live[j]];
            if (old->last < new->first) continue;
            if (place < 0 && b->offsets[live[j]] - start >= bytes) place = kept;
            if (place < 0) start = round_up(b->offsets[live[j]] + b->numbers[old->bytes], LINE);
            live[kept++] = live[j];
        }
        if (place < 0) place = kept;
        memmove(live + place + 1, live + place, (kept - place) * sizeof *live);
        live[place] = i, count = kept + 1, b->offsets[i] = start;
        total = most(total, start + bytes);
    }
    return round_up(total, LINE);
}

static size_t params_bytes(const step *s) {
    const kernel *k = ops_kernels[s->kernel];
    return k ? round_up(k->params_bytes + k->bytes_per_operand * s->operand_count, 8) : 0;
}

/* One allocation holds it all. After the offsets comes as much again, for placing buffers. */
static binding *new_binding(const plan *p) {
    size_t words = p->number_count + 2 * p->buffer_count, bytes = 0;
    for (const step *s = p->steps; s < p->steps + p->step_count; s++)
        bytes +=
            sizeof(job) + s->operand_count * sizeof(location) + 8 * s->size_count + params_bytes(s);
    binding *b = calloc(1, sizeof *b + 8 * words + bytes);
    if (!b) return (binding *)PyErr_NoMemory();
    b->plan = p, b->numbers = (int64_t *)(b + 1), b->offsets = b->numbers + p->number_count;
    b->jobs = (job *)(b->numbers + words);
    char *next = (char *)(b->jobs + p->step_count);
    for (int i = 0; i < p->step_count; i++) {
        const step *s = &p->steps[i];
        job *j = &b->jobs[i];
        j->alarm = i ? j[-1].alarm + (s[-1].guarded && !s->guarded) : 0;
        j->kernel = ops_kernels[s->kernel], j->operands = (location *)next;
        j->sizes = (int64_t *)(j->operands + s->operand_count);
        j->params = j->sizes + s->size_count;
        next = (char *)j->params + params_bytes(s);
    }
    return b;
}

static void free_binding(binding *b) {
    if (b) Py_XDECREF(b->primitives);
    free(b);
}

static effort prepare_kernel(binding *b, const step *s, job *j) {
    const plan *p = b->plan;
    tensor tensors[MAX_OPERANDS];
    for (int i = 0; i < s->operand_count; i++) {
        const operand *o = &p->operands[s->operands + i];
        tensor *t = &tensors[i];
        t->type = o->type, t->ndim = o->ndim, t->itemsize = o->itemsize;
        for (int d = 0; d < o->ndim; d++) {
            t->shape[d] = b->numbers[p->lists[o->axes + d]];
            t->stride[d] = b->numbers[p->lists[o->axes + o->ndim + d]];
        }
        b->brief &= item_count(t) <= BRIEF_ITEMS;
    }
    request r = {(const void *)s->options, tensors,       j->sizes,
                 s->operand_count,         s->size_count, p->threads};
    return j->kernel->prepare(&r, memset((void *)j->params, 0, params_bytes(s)));
}

PyObject *sizes_tuple(const step *s, const job *j) {
    PyObject *sizes = PyTuple_New(s->size_count);
    for (int i = 0; sizes && i < s->size_count; i++) {
        PyObject *size = PyLong_FromLongLong(j->sizes[i]);
        if (!size || PyTuple_SetItem(sizes, i, size)) Py_CLEAR(sizes);
    }
    return sizes;
}

/* Frozen weights, which are the last operands, come with the primitive, in layouts that it chose.
 */
int choose_primitive(binding *b, const step *s, job *j) {
    if (!b->primitives && !(b->primitives = PyList_New(0))) return -1;
    PyObject *sizes = sizes_tuple(s, j), *weights = NULL, *owner;
    PyObject *choice =
        sizes ? PyObject_CallFunctionObjArgs((PyObject *)s->options, sizes, NULL) : NULL;
    unsigned long long params = 0;
    int found = !choice ? -1 : choice != Py_None;
    if (found > 0 && (!PyArg_ParseTuple(choice, "KOO", &params, &weights, &owner) ||
                      PyList_Append(b->primitives, owner)))
        found = -1;
    j->params = (const void *)(uintptr_t)params;
    for (Py_ssize_t i = 0, count = found > 0 ? PyList_Size(weights) : 0; i < count; i++)
        j->operands[s->operand_count - count + i] =
            (location){-1, PyLong_AsUnsignedLongLong(PyList_GetItem(weights, i))};
    Py_XDECREF(sizes);
    Py_XDECREF(choice);
    return found;
}

static int bind(binding *b) {
    const plan *p = b->plan;
    int64_t scratch = 0, scratchpad = 0;
    b->scratch_offset = place_buffers(b, b->offsets + p->buffer_count);
    if (b->scratch_offset >= LARGEST_BUFFER) {
        PyErr_SetString(PyExc_MemoryError, "cannot allocate 2**48 bytes of working memory");
        return -1;
    }
    Py_CLEAR(b->primitives);
    b->team = 1, b->brief = p->step_count <= BRIEF_STEPS;
    for (int n = 0; n < p->step_count; n++) {
        const step *s = &p->steps[n];
        job *j = &b->jobs[n];
        for (int i = 0; i < s->size_count; i++) j->sizes[i] = b->numbers[p->lists[s->sizes + i]];
        for (int i = 0; i < s->operand_count; i++) {
            const operand *o = &p->operands[s->operands + i];
            const buffer *home = &p->buffers[o->buffer];
            int64_t start = home->slot ? (int64_t)home->address : b->offsets[o->buffer];
            j->operands[i] = o->dtype ? (location){home->slot, start + b->numbers[o->offset]}
                                      : (location){-1, 0};
        }
        if (j->kernel) {
            effort needed = prepare_kernel(b, s, j);
            j->tasks = needed.tasks, j->grains = needed.grains, j->together = needed.together;
            scratch = most(scratch, needed.scratch_bytes);
            /* Always the whole team: libgomp ends and restarts threads when its size changes. */
            if (j->tasks > 1) b->team = p->threads, b->brief = 0;
        } else if (s->kernel == K_ONEDNN && s->guarded) {
            j->params = NULL;
        } else if (s->kernel == K_ONEDNN) {
            int found = choose_primitive(b, s, j);
            if (found <= 0) return found;
            scratchpad = most(scratchpad, ((const onednn_params *)j->params)->scratchpad_bytes);
            b->brief = 0;
        } else {
            b->calls_python = 1;
        }
    }
    b->scratch_bytes = round_up(scratch, LINE);
    b->arena_bytes = b->scratch_offset + most(b->scratch_bytes * b->team, scratchpad);
    if (b->arena_bytes) b->arena_bytes += LINE; /* room to align it */
    return b->valid = 1;
}

/* 0 if a guard fails, 1 if the spare binding has these sizes already, or else 2 with new numbers.
 */
static int find_numbers(const plan *p, PyObject *inputs, int64_t *numbers) {
    const binding *spare = p->spare;
    int same = spare && spare->valid;
    memcpy(numbers, p->numbers, p->number_count * sizeof *numbers);
    for (const reading *r = p->readings; r < p->readings + p->reading_count; r++) {
        if (!read_number(r, inputs, &numbers[r->number])) return 0;
        same = same && spare->numbers[r->number] == numbers[r->number];
    }
    return same ? 1 : 2 * work_out(p, numbers);
}

int take_binding(plan *p, PyObject *inputs, binding **taken) {
    int64_t few[256],
        *numbers = p->number_count > 256 ? malloc(p->number_count * sizeof *numbers) : few;
    int found = numbers ? find_numbers(p, inputs, numbers) : (PyErr_NoMemory(), -1);
    binding *b = NULL;
    if (found > 0) {
        b = p->spare ? p->spare : new_binding(p);
        p->spare = NULL;
        if (!b) found = -1;
    }
    if (found == 2) {
        b->valid = 0;
        memcpy(b->numbers, numbers, p->number_count * sizeof *numbers);
        if ((found = bind(b)) <= 0) put_back(p, b);
    }
    if (numbers != few) free(numbers);
    *taken = b;
    return found;
}

void put_back(plan *p, binding *b) {
    binding *other = p->spare;
    p->spare = b;
    free_binding(other);
}

void ops_release_plan(plan *p) {
    PyGILState_STATE state = PyGILState_Ensure();
    put_back(p, NULL);
    PyGILState_Release(state);
}

int ops_latest_numbers(const plan *p, int64_t *numbers) {
    PyGILState_STATE state = PyGILState_Ensure();
    const binding *b = p->spare;
    if (b) memcpy(numbers, b->numbers, p->number_count * sizeof *numbers);
    PyGILState_Release(state);
    return b != NULL;
}

PyObject *array_of(const binding *b, const operand *o, char *data) {
    npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    const int *axes = b->plan->lists + o->axes;
    for (int d = 0; d < o->ndim; d++) {
        shape[d] = b->numbers[axes[d]];
        strides[d] = b->numbers[axes[o->ndim + d]] * o->itemsize;
    }
    Py_INCREF((PyObject *)o->dtype);
    return PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)o->dtype, o->ndim, shape, strides,
                                data, data ? NPY_ARRAY_WRITEABLE : 0, NULL);
}
