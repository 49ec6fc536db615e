/* The functions that Python calls with its own objects, and so with the GIL. */
#define IMPORTS_NUMPY
#include "runtime.h"

#define NO_IMPORT_UFUNC
#define PY_UFUNC_UNIQUE_SYMBOL ops_ufunc_api
#include <numpy/ufuncobject.h>

static PyObject *bad_index, *check_for_stop;
PyObject *ops_diverged, *ops_quiet;

void raise_bad_index(int64_t index, int64_t length, int step) {
    PyObject *args = Py_BuildValue("LLi", (long long)index, (long long)length, step);
    if (args) PyErr_SetObject(bad_index, args);
    Py_XDECREF(args);
}

/* Seldom, since taking the GIL back from a busy thread costs 5 ms. */
static const double HEEDING_PERIOD = 0.1;
static _Thread_local double last_heeded;

int is_time_to_heed(void) { return now() - last_heeded > HEEDING_PERIOD; }

int heed_requests(void) {
    if (!is_time_to_heed()) return 0;
    last_heeded = now();
    PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(check_for_stop);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static binding *fixed_binding(PyObject *address) {
    plan *p = PyLong_AsVoidPtr(address);
    binding *b = NULL;
    int found = p ? take_binding(p, NULL, &b) : -1;
    if (!found) PyErr_SetString(PyExc_RuntimeError, "a plan of fixed sizes could not be bound");
    return found > 0 ? b : NULL;
}

/* run(plan, *arrays): runs a plan of fixed sizes on its inputs and outputs. Returns False, having
 * done nothing, if one of them is misaligned. */
static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    char *arrays[count];
    for (Py_ssize_t i = 1; i < count; i++) {
        int is_array = PyArray_CheckExact(args[i]);
        if (is_array && !PyArray_ISALIGNED((PyArrayObject *)args[i])) Py_RETURN_FALSE;
        arrays[i - 1] = is_array ? PyArray_BYTES((PyArrayObject *)args[i]) : NULL;
    }
    binding *b = fixed_binding(args[0]);
    if (!b) return NULL;
    char *arena = b->arena_bytes ? malloc(b->arena_bytes) : NULL;
    int status = -1;
    if (arena || !b->arena_bytes) status = execute(b, arrays, NULL, arena, NULL);
    else
        PyErr_Format(PyExc_MemoryError, "cannot allocate %lld bytes of working memory",
                     (long long)b->arena_bytes);
    free(arena);
    put_back((plan *)b->plan, b);
    return status ? NULL : Py_NewRef(Py_True);
}

/* The bytes from the lowest of an array's items to the highest. */
static void find_bounds(PyArrayObject *x, uintptr_t *low, uintptr_t *high) {
    *low = (uintptr_t)PyArray_BYTES(x), *high = *low + PyArray_ITEMSIZE(x);
    for (int d = 0; d < PyArray_NDIM(x); d++)
        *(PyArray_STRIDE(x, d) < 0 ? low : high) += PyArray_STRIDE(x, d) * (PyArray_DIM(x, d) - 1);
    if (!PyArray_SIZE(x)) *high = *low = 0;
}

/* overlap(values, places): whether an array at one of these places of a list may share memory with
 * another array in it. NumPy would take a third of a microsecond for each pair. */
static PyObject *overlap(PyObject *module, PyObject *args) {
    PyObject *values, *places;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &values, &PyList_Type, &places)) return NULL;
    for (Py_ssize_t k = 0; k < PyList_Size(places); k++) {
        Py_ssize_t place = PyLong_AsSsize_t(PyList_GetItem(places, k));
        PyObject *written = PyList_GetItem(values, place);
        if (!written) return NULL;
        uintptr_t low = 0, high = 0, from, to;
        if (PyArray_CheckExact(written)) find_bounds((PyArrayObject *)written, &low, &high);
        for (Py_ssize_t i = 0; i < PyList_Size(values); i++) {
            PyObject *other = PyList_GetItem(values, i);
            if (i == place || !PyArray_CheckExact(other)) continue;
            find_bounds((PyArrayObject *)other, &from, &to);
            if (from < high && low < to) Py_RETURN_TRUE;
        }
    }
    Py_RETURN_FALSE;
}

static PyMethodDef functions[] = {
    {"overlap", overlap, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"drive", drive, METH_VARARGS, NULL},
    {NULL},
};

int ops_install(uintptr_t address) {
    PyObject *module = (PyObject *)address;
    PyGILState_STATE state = PyGILState_Ensure();
    int failed = PyArray_ImportNumPyAPI() || PyModule_AddFunctions(module, functions) ||
                 !(bad_index = PyObject_GetAttrString(module, "BadIndex")) ||
                 !(check_for_stop = PyObject_GetAttrString(module, "check_for_stop")) ||
                 !(ops_diverged = PyObject_GetAttrString(module, "Diverged")) ||
                 !(ops_quiet = PyObject_GetAttrString(module, "QUIET"));
    if (failed) PyErr_Print();
    PyGILState_Release(state);
    return failed;
}

int ops_ufunc_loop(uintptr_t address, int index, uint64_t *found) {
    const PyUFuncObject *ufunc = (const PyUFuncObject *)address;
    if (!ufunc->functions || index >= ufunc->ntypes) return 0;
    found[0] = (uintptr_t)ufunc->functions[index];
    found[1] = ufunc->data ? (uintptr_t)ufunc->data[index] : 0;
    return found[0] != 0;
}
