/* What the module's files share: reading arguments, and the functions that module.c exports.
 *
 * Another thread may be rewriting the caller's arrays. So an id or a length is loaded once, and
 * only that copy is checked and used. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
/* Less work takes a few microseconds, while getting the GIL back may take milliseconds. */
#define TINY_VALUES 32768
#define VALUES_PER_INDEX 16

#pragma GCC visibility push(hidden)
typedef PyObject *Function(PyObject *module, PyObject *args, PyObject *kwargs);
Function pool, gather, place, are_finite, check_bags, take_bags, join_bags, scatter;
Function mix_keys, find_keys, copy_runs, find_places;
const char *choose_instructions(void);
#pragma GCC visibility pop

/* Volatile, so that the compiler cannot load again after the check. */
typedef const volatile int32_t __attribute__((aligned(1), may_alias)) Shared32;
typedef const volatile int64_t __attribute__((aligned(1), may_alias)) Shared64;

/* A negative value becomes a huge one, which fails every upper bound. */
INLINE uint64_t index_at(const void *array, bool is_wide, size_t i) {
    return (uint64_t)(is_wide ? ((Shared64 *)array)[i] : (int64_t)((Shared32 *)array)[i]);
}

INLINE uint64_t item(const Py_buffer *array, size_t i) {
    return index_at(array->buf, array->itemsize == 8, i);
}

/* NULL if the GIL was kept. */
static inline PyThreadState *release_gil_for(double values) {
    return values < TINY_VALUES ? NULL : PyEval_SaveThread();
}

static inline bool require(bool holds, const char *message) {
    if (!holds) PyErr_SetString(PyExc_ValueError, message);
    return holds;
}

/* `codes` are the struct module's. The caller releases `view`, even after a failure. */
static inline bool get_array(PyObject *object, Py_buffer *view, const char *name, int ndim,
                             const char *codes) {
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) < 0) return false;
    const char *format = view->format ? view->format : "B";
    if (*format == '@' || *format == '=' || *format == '<') format++;
    Py_ssize_t size = view->itemsize;
    bool fits = *format == 'B' ? size == 1 : *format == 'e' ? size == 2
              : *format == 'f' || *format == 'i' ? size == 4 : size == 4 || size == 8;
    if (fits && *format && !format[1] && strchr(codes, *format) && view->ndim == ndim &&
        PyBuffer_IsContiguous(view, 'C'))
        return true;
    PyErr_Format(PyExc_ValueError, "%s has the wrong dtype or shape, or is not contiguous", name);
    return false;
}

/* The list ends with NULL. */
static inline void release_all(Py_buffer **views) {
    while (*views) PyBuffer_Release(*views++);
}

static inline bool get_writable(PyObject *object, Py_buffer *view, const char *name, int ndim,
                                const char *codes) {
    return get_array(object, view, name, ndim, codes) &&
           require(!view->readonly, "an output is read-only");
}

static inline bool get_size(PyObject *object, size_t *size, const char *message) {
    Py_ssize_t value = PyNumber_AsSsize_t(object, NULL);
    *size = value;
    return !(value == -1 && PyErr_Occurred()) && require(value >= 0, message);
}

static inline bool get_flag(PyObject *object, bool *flag) {
    int truth = PyObject_IsTrue(object);
    *flag = truth > 0;
    return truth >= 0;
}
