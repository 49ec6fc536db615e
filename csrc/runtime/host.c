/* Steps that call Python. What they return joins the plan where it lies, with no copy. */
#include "runtime.h"

static int is_ragged(const operand *o) {
    return ((PyArray_Descr *)o->dtype)->type_num == NPY_OBJECT;
}

int is_unshared(PyArrayObject *x) {
    if (Py_REFCNT((PyObject *)x) != 1 || !PyArray_ISBEHAVED(x)) return 0;
    PyObject *base = PyArray_BASE(x);
    if (!base) return PyArray_CHKFLAGS(x, NPY_ARRAY_OWNDATA);
    return PyArray_CheckExact(base) && is_unshared((PyArrayObject *)base);
}

/* The result as an array of the plan's own, laid out as the operand is. Steals the reference. */
static PyObject *adopted(const binding *b, const operand *o, PyObject *result, int number) {
    PyArrayObject *x = (PyArrayObject *)result;
    if (!PyArray_CheckExact(result)) {
        x = (PyArrayObject *)PyArray_FromAny(result, NULL, 0, 0, NPY_ARRAY_ENSUREARRAY, NULL);
        Py_DECREF(result);
        if (!x) return NULL;
    }
    const int *axes = b->plan->lists + o->axes;
    int fits = is_ragged(o) || (PyArray_NDIM(x) == o->ndim &&
                                PyArray_EquivTypes(PyArray_DESCR(x), (PyArray_Descr *)o->dtype));
    int stays = is_unshared(x);
    for (int d = 0; fits && d < o->ndim; d++) {
        fits = PyArray_DIM(x, d) == b->numbers[axes[d]];
        stays &= PyArray_DIM(x, d) == 1 ||
                 PyArray_STRIDE(x, d) == b->numbers[axes[o->ndim + d]] * o->itemsize;
    }
    if (fits && stays) return (PyObject *)x;
    PyObject *copy = NULL;
    if (!fits) {
        PyObject *which = PyLong_FromLong(number);
        if (which) PyErr_SetObject(ops_diverged, which);
        Py_XDECREF(which);
    } else if (is_ragged(o)) {
        copy = PyArray_NewCopy(x, NPY_KEEPORDER);
    } else if ((copy = array_of(b, o, NULL)) && PyArray_CopyInto((PyArrayObject *)copy, x)) {
        Py_CLEAR(copy);
    }
    Py_DECREF(x);
    return copy;
}

/* Frees what earlier steps made and no later one reads. Outputs are read to the end. */
static void free_the_dead(host *h, const plan *p, int number) {
    int settled = 1;
    for (int i = h->oldest; i < p->buffer_count && p->buffers[i].first < number; i++) {
        const buffer *each = &p->buffers[i];
        if (each->slot > p->inputs + p->outputs) {
            if (each->last >= number) settled = 0;
            else PyList_SetItem(h->objects, each->slot - 1, Py_NewRef(Py_None));
        }
        h->oldest += settled;
    }
}

static PyObject *call_step(host *h, const binding *b, int number, char **arrays, char *arena) {
    const step *s = &b->plan->steps[number];
    const job *j = &b->jobs[number];
    int place = 0;
    PyObject *args = PyTuple_New(1 + !!s->size_count + s->operand_count - s->results);
    if (args) PyTuple_SetItem(args, place++, Py_NewRef((PyObject *)s->options));
    for (int i = s->results - !!s->size_count; args && i < s->operand_count; i++) {
        const operand *o = &b->plan->operands[s->operands + i];
        PyObject *arg = i < s->results ? sizes_tuple(s, j)
                        : is_ragged(o)
                            ? Py_NewRef(PyList_GetItem(h->objects, j->operands[i].slot - 1))
                            : array_of(b, o, address(j->operands[i], arrays, arena));
        if (!arg || PyTuple_SetItem(args, place++, arg)) Py_CLEAR(args);
    }
    PyObject *result = args ? PyObject_CallObject(h->run, args) : NULL;
    Py_XDECREF(args);
    return result;
}

int run_in_python(host *h, const binding *b, int number, char **arrays, char *arena) {
    const step *s = &b->plan->steps[number];
    if (!h->run) { /* only one thread at a time can be in a context */
        PyObject *context = PyObject_CallMethod(ops_quiet, "copy", NULL);
        h->run = context ? PyObject_GetAttrString(context, "run") : NULL;
        Py_XDECREF(context);
        if (!h->run) return -1;
    }
    free_the_dead(h, b->plan, number);
    PyObject *result = call_step(h, b, number, arrays, arena);
    if (!result) return -1;
    /* Several results come in a list, which is emptied so that each has one owner. */
    int status = 0;
    for (int i = 0; !status && i < s->results; i++) {
        PyObject *own = s->results > 1 ? PyObject_CallMethod(result, "pop", "i", 0) : result;
        int64_t slot = b->jobs[number].operands[i].slot;
        own = own ? adopted(b, &b->plan->operands[s->operands + i], own, number) : NULL;
        if (own) arrays[slot - 1] = PyArray_BYTES((PyArrayObject *)own);
        status = own ? PyList_SetItem(h->objects, slot - 1, own) : -1;
    }
    if (s->results != 1) Py_DECREF(result);
    return status;
}
