/* The functions that Python calls with its own objects, and so with the GIL. */
#define IMPORTS_NUMPY
#include "runtime.h"

static PyObject *bad_index;

void raise_bad_index(int64_t index, int64_t length, int step) {
    PyObject *args = Py_BuildValue("LLi", (long long)index, (long long)length, step);
    if (args) PyErr_SetObject(bad_index, args);
    Py_XDECREF(args);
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
    if (arena || !b->arena_bytes) status = execute(b, arrays, arena, NULL);
    else
        PyErr_Format(PyExc_MemoryError, "cannot allocate %lld bytes of working memory",
                     (long long)b->arena_bytes);
    free(arena);
    put_back((plan *)b->plan, b);
    return status ? NULL : Py_NewRef(Py_True);
}

static PyMethodDef functions[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"drive", drive, METH_VARARGS, NULL},
    {NULL},
};

int ops_install(uintptr_t address) {
    PyObject *module = (PyObject *)address;
    PyGILState_STATE state = PyGILState_Ensure();
    int failed = PyArray_ImportNumPyAPI() || PyModule_AddFunctions(module, functions) ||
                 !(bad_index = PyObject_GetAttrString(module, "BadIndex"));
    if (failed) PyErr_Print();
    PyGILState_Release(state);
    return failed;
}
