/* Takes a call through a program's stages, with its branches and loops.
 *
 * A junction is a Python list of (address of a `stage`, the object that owns it). The first whose
 * guards pass is run. Python is called to plan a stage when none does, and for a node that has no
 * kernel. Values travel in lists, which are borrowed by the functions that take them. */
#include "runtime.h"

typedef struct {
    PyObject *caller; /* told of each stage if it is `watching`, and asked to run nodes in Python */
    int watching;
    PyObject *arena;
} journey;

static int64_t stages_begun;
static const int64_t MOST_SLACK = 64 << 20;
static const double GIL_TURN = 0.005;

static PyObject *travel(journey *t, PyObject *junction, PyObject *live);

static int is_plain(PyObject *value) {
    PyArrayObject *x = (PyArrayObject *)value;
    return PyArray_CheckExact(value) && PyArray_ITEMSIZE(x) && !PyDataType_REFCHK(PyArray_DESCR(x));
}

/* The inputs, with copies of any that kernels cannot read where they are. */
static PyObject *usable(PyObject *live) {
    PyObject *inputs = PySequence_List(live);
    for (Py_ssize_t i = 0; inputs && i < PyList_Size(inputs); i++) {
        PyArrayObject *x = (PyArrayObject *)PyList_GetItem(inputs, i);
        if (!is_plain((PyObject *)x)) continue;
        int fits = PyArray_ISALIGNED(x) && PyArray_ISNOTSWAPPED(x);
        for (int d = 0; !PyArray_IS_C_CONTIGUOUS(x) && d < PyArray_NDIM(x); d++)
            fits &= PyArray_STRIDE(x, d) % PyArray_ITEMSIZE(x) == 0;
        if (fits) continue;
        PyArray_Descr *native = PyArray_DescrNewByteorder(PyArray_DESCR(x), NPY_NATIVE);
        PyObject *copy =
            native ? PyArray_FromArray(x, native, NPY_ARRAY_ENSURECOPY | NPY_ARRAY_CARRAY) : NULL;
        if (!copy || PyList_SetItem(inputs, i, copy)) Py_CLEAR(inputs);
    }
    return inputs;
}

static int has_kinds(const plan *p, PyObject *inputs) {
    if (PyList_Size(inputs) != p->inputs) return 0;
    for (int i = 0; i < p->inputs; i++) {
        PyArrayObject *x = (PyArrayObject *)PyList_GetItem(inputs, i);
        PyArray_Descr *dtype = (PyArray_Descr *)p->operands[i].dtype;
        if (is_plain((PyObject *)x) != (dtype != NULL)) return 0;
        if (dtype && (PyArray_NDIM(x) != p->operands[i].ndim ||
                      (PyArray_DESCR(x) != dtype && !PyArray_EquivTypes(PyArray_DESCR(x), dtype))))
            return 0;
    }
    return 1;
}

static stage *stage_of(PyObject *entry) { return PyLong_AsVoidPtr(PyTuple_GetItem(entry, 0)); }

static int try_stage(PyObject *entry, PyObject *inputs, binding **b) {
    plan *p = stage_of(entry)->plan;
    return has_kinds(p, inputs) ? take_binding(p, inputs, b) : 0;
}

/* The junction's entry for these inputs, and its binding. */
static PyObject *find_stage(PyObject *junction, PyObject *inputs, binding **b) {
    for (Py_ssize_t i = 0; i < PyList_Size(junction); i++) {
        PyObject *entry = Py_NewRef(PyList_GetItem(junction, i));
        int found = try_stage(entry, inputs, b);
        if (found > 0) return entry;
        Py_DECREF(entry);
        if (found) return NULL;
    }
    PyObject *entry = PyObject_CallMethod(junction, "plan", "(O)", inputs);
    int found = entry ? try_stage(entry, inputs, b) : -1;
    if (!found)
        PyErr_SetString(PyExc_ValueError,
                        "a size is over 2**62, or an input changed during the call");
    if (found <= 0) Py_CLEAR(entry);
    return entry;
}

/* It grows ahead of need, or a lengthening input would fault its pages in again on every call. */
static char *arena_of(journey *t, int64_t bytes) {
    if (!t->arena || PyArray_DIM((PyArrayObject *)t->arena, 0) < bytes) {
        npy_intp size = bytes + least(bytes / 2, MOST_SLACK) + 1;
        Py_CLEAR(t->arena);
        if (!(t->arena = PyArray_SimpleNew(1, &size, NPY_UINT8))) return NULL;
    }
    return PyArray_BYTES((PyArrayObject *)t->arena);
}

static int tell(journey *t, const char *event, PyObject *owner, PyObject *values,
                PyObject *seconds) {
    PyObject *result = PyObject_CallMethod(t->caller, event, "OOO", owner, values, seconds);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Runs the plan, and appends its outputs to `arrays`. A watcher gets the steps' `seconds`. */
static int run_plan(journey *t, binding *b, PyObject *arrays, PyObject **seconds) {
    const plan *p = b->plan;
    const int kept = p->inputs + p->outputs;
    for (int i = p->inputs; i < p->slots; i++) {
        int later = i >= kept || p->buffers[p->operands[i].buffer].made;
        PyObject *output = later ? Py_NewRef(Py_None) : array_of(b, &p->operands[i], NULL);
        int failed = !output || PyList_Append(arrays, output);
        Py_XDECREF(output);
        if (failed) return -1;
    }
    npy_intp steps = p->step_count;
    if (t->watching && !(*seconds = PyArray_ZEROS(1, &steps, NPY_DOUBLE, 0))) return -1;
    char *arena = arena_of(t, b->arena_bytes), **data = PyMem_Malloc(p->slots * sizeof *data);
    for (int i = 0; data && i < kept; i++) {
        PyObject *array = PyList_GetItem(arrays, i);
        data[i] = PyArray_CheckExact(array) ? PyArray_BYTES((PyArrayObject *)array) : NULL;
    }
    double *times = *seconds ? PyArray_DATA((PyArrayObject *)*seconds) : NULL;
    int status = !arena ? -1
                 : data ? execute(b, data, arrays, arena, times)
                        : (PyErr_NoMemory(), -1);
    PyMem_Free(data);
    return status || p->slots == kept ? status : PyList_SetSlice(arrays, kept, p->slots, NULL);
}

static PyObject *pick(const stage *s, PyObject *arrays, int first, int end) {
    PyObject *values = PyList_New(end - first);
    for (int i = first, count = PyList_Size(arrays); values && i < end; i++) {
        int at = s->picks[i];
        PyObject *value = at < count ? PyList_GetItem(arrays, at)
                                     : PyList_GetItem((PyObject *)s->fixed, at - count);
        PyList_SetItem(values, i - first, Py_NewRef(value));
    }
    return values;
}

/* The only item of an array, if it has one item and that type. */
static const void *only_item(PyObject *value, int type) {
    PyArrayObject *x = (PyArrayObject *)value;
    int fits = PyArray_CheckExact(value) && PyArray_TYPE(x) == type && PyArray_SIZE(x) == 1;
    return fits && PyArray_ISBEHAVED_RO(x) ? PyArray_DATA(x) : NULL;
}

static PyObject *scalar(int type, const void *value) {
    PyObject *x = PyArray_SimpleNew(0, NULL, type);
    if (x) memcpy(PyArray_DATA((PyArrayObject *)x), value, PyArray_ITEMSIZE((PyArrayObject *)x));
    return x;
}

/* The node's own Python, which also has the words for whatever is wrong with its arguments. */
static PyObject *call_node(journey *t, PyObject *owner, PyObject *args) {
    return PyObject_CallMethod(t->caller, "call", "OO", owner, args);
}

/* The arguments are a condition and what the bodies capture. */
static PyObject *branch(journey *t, const stage *s, PyObject *owner, PyObject *args) {
    const npy_bool *condition = only_item(PyList_GetItem(args, 0), NPY_BOOL);
    if (!condition) return call_node(t, owner, args);
    PyObject *captured = PyList_GetSlice(args, 1, s->arguments);
    PyObject *results = captured ? travel(t, (PyObject *)s->bodies[!*condition], captured) : NULL;
    Py_XDECREF(captured);
    return results;
}

/* One trip. `inputs` are (trip, condition, *state, *captured), and the body gives (condition,
 * *state, *scanned). `scanned` collects the rows of all scans, a trip at a time. */
static int make_trip(journey *t, const stage *s, int64_t trip, PyObject *inputs,
                     PyObject *scanned) {
    PyObject *number = scalar(NPY_INT64, &trip);
    if (!number || PyList_SetItem(inputs, 0, number)) return -1;
    PyObject *results = travel(t, (PyObject *)s->bodies[0], inputs);
    int status = results ? 0 : -1;
    for (Py_ssize_t i = 0; !status && i < PyList_Size(results); i++) {
        PyObject *value = PyList_GetItem(results, i);
        status = i <= s->carried ? PyList_SetItem(inputs, 1 + i, Py_NewRef(value))
                                 : PyList_Append(scanned, value);
    }
    Py_XDECREF(results);
    return status ? -1 : heed_requests();
}

/* The arguments are a trip count and a condition, either of which may be None, the first state,
 * and what the body captures. Python stacks the scans, and refuses a condition that is no bool. */
static PyObject *loop(journey *t, const stage *s, PyObject *owner, PyObject *args) {
    static const int64_t ENDLESS = INT64_MAX;
    static const npy_bool YES = 1;
    PyObject *count = PyList_GetItem(args, 0), *condition = PyList_GetItem(args, 1),
             *results = NULL;
    const int64_t *limit = count == Py_None ? &ENDLESS : only_item(count, NPY_INT64);
    const npy_bool *going = condition == Py_None ? &YES : only_item(condition, NPY_BOOL);
    if (!limit || !going) return call_node(t, owner, args);
    int heeds = condition != Py_None || count == Py_None;
    PyObject *inputs = PySequence_List(args), *scanned = PyList_New(0);
    PyObject *first = condition == Py_None ? scalar(NPY_BOOL, going) : Py_NewRef(condition);
    int status = inputs && scanned && first ? PyList_SetItem(inputs, 1, Py_NewRef(first)) : -1;
    double held = now();
    for (int64_t trip = 0; !status && going && *going && trip < *limit; trip++) {
        status = make_trip(t, s, trip, inputs, scanned);
        if (heeds) going = only_item(PyList_GetItem(inputs, 1), NPY_BOOL);
        if (now() - held > GIL_TURN) {
            PyEval_RestoreThread(PyEval_SaveThread());
            held = now();
        }
    }
    if (!status && going && s->results <= s->carried)
        results = PyList_GetSlice(inputs, 2, 2 + s->carried);
    else if (!status)
        results = PyObject_CallMethod(t->caller, "end_loop", "OOOO", owner, args, inputs, scanned);
    Py_XDECREF(inputs);
    Py_XDECREF(scanned);
    Py_XDECREF(first);
    return results;
}

/* The values that are handed on, with the results of the node that ends the stage. */
static PyObject *run_sequel(journey *t, const stage *s, PyObject *owner, PyObject *arrays) {
    PyObject *live = pick(s, arrays, s->arguments, s->pick_count);
    if (!live || s->sequel == RETURN || s->sequel == GO_ON) return live;
    double start = t->watching ? now() : 0;
    PyObject *args = pick(s, arrays, 0, s->arguments), *results = NULL;
    if (args)
        results = s->sequel == BRANCH ? branch(t, s, owner, args)
                  : s->sequel == LOOP ? loop(t, s, owner, args)
                                      : call_node(t, owner, args);
    int failed = !results;
    if (results && t->watching) {
        PyObject *seconds = PyFloat_FromDouble(now() - start);
        failed = !seconds || tell(t, "ended", owner, results, seconds);
        Py_XDECREF(seconds);
    }
    for (int i = 0; !failed && i < s->results; i++)
        failed =
            PyList_Append(live, i < PyList_Size(results) ? PyList_GetItem(results, i) : Py_None);
    if (failed) Py_CLEAR(live);
    Py_XDECREF(args);
    Py_XDECREF(results);
    return live;
}

/* Has the stage say which node an error belongs to. */
static void blame(PyObject *owner, int in_sequel) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    PyObject *named = PyObject_CallMethod(owner, "blamed", "Oi", error, in_sequel);
    if (named) PyErr_SetObject((PyObject *)Py_TYPE(named), named);
    Py_XDECREF(named);
    Py_XDECREF(kind);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
}

static PyObject *travel(journey *t, PyObject *junction, PyObject *given) {
    PyObject *live = Py_NewRef(given);
    Py_INCREF(junction);
    while (junction && live) {
        binding *b;
        PyObject *arrays = usable(live), *entry = arrays ? find_stage(junction, arrays, &b) : NULL;
        Py_CLEAR(live);
        Py_CLEAR(junction);
        if (entry) {
            stage *s = stage_of(entry);
            PyObject *owner = PyTuple_GetItem(entry, 1);
            s->used = ++stages_begun;
            PyObject *seconds = NULL;
            int failed = run_plan(t, b, arrays, &seconds);
            put_back(s->plan, b);
            if (!failed && seconds) failed = tell(t, "ran", owner, arrays, seconds);
            Py_XDECREF(seconds);
            if (failed || !(live = run_sequel(t, s, owner, arrays))) blame(owner, !failed);
            junction = Py_XNewRef((PyObject *)s->next);
            if (junction && live && heed_requests()) Py_CLEAR(live);
        }
        Py_XDECREF(arrays);
        Py_XDECREF(entry);
    }
    Py_XDECREF(junction);
    return live;
}

/* A result that nothing else holds is the caller's as it is. Any other is copied. */
static int make_fresh(journey *t, PyObject *results) {
    for (Py_ssize_t i = 0; i < PyList_Size(results); i++) {
        PyObject *value = PyList_GetItem(results, i);
        PyArrayObject *x = (PyArrayObject *)value;
        if (PyArray_CheckExact(value) && PyArray_IS_C_CONTIGUOUS(x) && is_unshared(x)) continue;
        PyObject *copy = PyObject_CallMethod(t->caller, "fresh", "(O)", value);
        if (!copy || PyList_SetItem(results, i, copy)) return -1;
    }
    return 0;
}

/* drive(junction, inputs, arenas, caller, watching): the results, with an arena from the pool. */
PyObject *drive(PyObject *module, PyObject *args) {
    journey t = {0};
    PyObject *junction, *inputs, *arenas;
    if (!PyArg_ParseTuple(args, "O!OO!Op", &PyList_Type, &junction, &inputs, &PyList_Type, &arenas,
                          &t.caller, &t.watching))
        return NULL;
    Py_ssize_t spare = PyList_Size(arenas);
    if (spare) {
        t.arena = Py_NewRef(PyList_GetItem(arenas, spare - 1));
        PyList_SetSlice(arenas, spare - 1, spare, NULL);
    }
    PyObject *results = travel(&t, junction, inputs);
    if (results && (make_fresh(&t, results) || (t.arena && PyList_Append(arenas, t.arena))))
        Py_CLEAR(results);
    Py_XDECREF(t.arena);
    return results;
}
