/* `pool` and `gather`, as twin.py defines them. This file checks; kernels.h computes.
 *
 * Another thread may be rewriting the caller's arrays. So an id or a length is loaded once, and
 * only that copy is checked and used. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>

#include "kernels.h"

/* Rows are found and prefetched this many at a time, or a whole bag's if that is longer. */
#define RUN_IDS 64
#define PREFETCH_BYTES 256
/* Less work takes a few microseconds, while getting the GIL back may take milliseconds. */
#define TINY_VALUES 32768
#define VALUES_PER_INDEX 16

typedef struct {
    Py_buffer rows;
    Dtype dtype;
    size_t dim, key, column;
    bool is_mean, is_weighted;
} Lookup;

/* Volatile, so that the compiler cannot load again after the check. */
typedef const volatile int32_t __attribute__((aligned(1), may_alias)) Shared32;
typedef const volatile int64_t __attribute__((aligned(1), may_alias)) Shared64;

static const char BAD_ID[] = "an id is out of range";
static const char NO_MEMORY[] = "out of memory";
static bool (*pool_run)(const Run *) = pool_portable;

/* A negative value becomes a huge one, which fails every upper bound. */
INLINE uint64_t index_at(const void *array, bool is_wide, size_t i) {
    return (uint64_t)(is_wide ? ((Shared64 *)array)[i] : (int64_t)((Shared32 *)array)[i]);
}

static bool find_rows(const Py_buffer *table, const Py_buffer *ids, size_t first, size_t count,
                      const uint8_t **found) {
    const uint8_t *base = table->buf;
    const void *array = ids->buf;
    size_t num_rows = table->shape[0], stride = table->shape[1];
    size_t ahead = stride < PREFETCH_BYTES ? stride : PREFETCH_BYTES;
    bool is_wide = ids->itemsize == 8;
    for (size_t i = 0; i < count; i++) {
        uint64_t id = index_at(array, is_wide, first + i);
        if (id >= num_rows) return false;
        found[i] = base + id * stride;
        for (size_t at = 0; at < ahead; at += 64) __builtin_prefetch(found[i] + at);
    }
    return true;
}

/* The next three run without the GIL, so they return their error, or NULL. */

static const char *pool_lookup(const Lookup *lookup, const Py_buffer *ids, const size_t *offsets,
                               const uint8_t *weights, const Py_buffer *out, const uint8_t **rows,
                               bool *finite) {
    size_t batch = out->shape[0], stride = out->shape[1] * out->itemsize;
    if (!lookup->is_weighted) weights = NULL;
    else if (!weights && offsets[batch] > offsets[0]) return "a weighted lookup needs weights";
    for (size_t start = 0, end; start < batch; start = end) {
        size_t first = offsets[start];
        for (end = start + 1; end < batch && offsets[end + 1] - first <= RUN_IDS;) end++;
        if (!find_rows(&lookup->rows, ids, first, offsets[end] - first, rows)) return BAD_ID;
        *finite &= pool_run(&(Run){
            .dtype = lookup->dtype, .dim = lookup->dim, .bags = end - start,
            .offsets = offsets + start, .rows = rows, .weights = weights ? weights + 4 * first : NULL,
            .out = (uint8_t *)out->buf + start * stride + lookup->column * out->itemsize,
            .out_stride = stride, .is_mean = lookup->is_mean, .is_half = out->itemsize == 2});
    }
    return NULL;
}

static const char *pool_all(const Lookup *lookups, size_t count, const Py_buffer *ids,
                            const Py_buffer *lengths, const uint8_t *weights, const Py_buffer *out,
                            bool *finite) {
    size_t bags = lengths->shape[0], num_ids = ids->shape[0], total = 0, longest = RUN_IDS;
    size_t *offsets = bags < SIZE_MAX / sizeof *offsets ? malloc((bags + 1) * sizeof *offsets) : NULL;
    if (!offsets) return NO_MEMORY;
    const void *array = lengths->buf;
    bool is_wide = lengths->itemsize == 8;
    offsets[0] = 0;
    for (size_t b = 0; b < bags; b++) {
        uint64_t length = index_at(array, is_wide, b);
        if (length > num_ids - total) {
            free(offsets);
            return "lengths are negative, or add up to more than the ids";
        }
        if (length > longest) longest = length;
        offsets[b + 1] = total += length;
    }
    const uint8_t **rows = calloc(longest, sizeof *rows);
    const char *error = rows ? NULL : NO_MEMORY;
    for (size_t i = 0; i < count && !error; i++) {
        const size_t *of_key = offsets + lookups[i].key * out->shape[0];
        error = pool_lookup(&lookups[i], ids, of_key, weights, out, rows, finite);
    }
    free(rows);
    free(offsets);
    return error;
}

static const char *gather_all(const Lookup *table, const Py_buffer *ids, const Py_buffer *out,
                              bool *finite) {
    const uint8_t *rows[RUN_IDS];
    size_t offsets[RUN_IDS + 1], num_ids = ids->shape[0], stride = table->dim * out->itemsize;
    bool is_half = out->itemsize == 2;
    for (size_t i = 0; i <= RUN_IDS; i++) offsets[i] = i;
    for (size_t first = 0; first < num_ids; first += RUN_IDS) {
        size_t count = num_ids - first < RUN_IDS ? num_ids - first : RUN_IDS;
        uint8_t *to = (uint8_t *)out->buf + first * stride;
        if (!find_rows(&table->rows, ids, first, count, rows)) return BAD_ID;
        if (table->dtype == (is_half ? FP16 : FP32)) {
            for (size_t i = 0; i < count; i++) memmove(to + i * stride, rows[i], stride);
            if (is_half) *finite &= halves_are_finite(to, count * table->dim);
        } else {
            *finite &= pool_run(&(Run){
                .dtype = table->dtype, .dim = table->dim, .bags = count, .offsets = offsets,
                .rows = rows, .out = to, .out_stride = stride, .is_half = is_half});
        }
    }
    return NULL;
}

static bool require(bool holds, const char *message) {
    if (!holds) PyErr_SetString(PyExc_ValueError, message);
    return holds;
}

static PyObject *result(const char *error, bool finite) {
    if (error == NO_MEMORY) return PyErr_NoMemory();
    return require(!error, error) ? PyBool_FromLong(finite) : NULL;
}

/* `codes` are the struct module's. The caller releases `view`, even after a failure. */
static bool get_array(PyObject *object, Py_buffer *view, const char *name, int ndim,
                      const char *codes) {
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) < 0) return false;
    const char *format = view->format ? view->format : "B";
    if (*format == '@' || *format == '=' || *format == '<') format++;
    Py_ssize_t size = view->itemsize;
    bool fits = *format == 'B' ? size == 1 : *format == 'e' ? size == 2
              : *format == 'f' ? size == 4 : size == 4 || size == 8;
    if (fits && *format && !format[1] && strchr(codes, *format) && view->ndim == ndim &&
        PyBuffer_IsContiguous(view, 'C'))
        return true;
    PyErr_Format(PyExc_ValueError, "%s has the wrong dtype or shape, or is not contiguous", name);
    return false;
}

static bool get_out(PyObject *object, Py_buffer *out) {
    return get_array(object, out, "out", 2, "fe") && require(!out->readonly, "out is read-only");
}

static bool get_size(PyObject *object, size_t *size, const char *message) {
    Py_ssize_t value = PyNumber_AsSsize_t(object, NULL);
    *size = value;
    return !(value == -1 && PyErr_Occurred()) && require(value >= 0, message);
}

static bool get_flag(PyObject *object, bool *flag) {
    int truth = PyObject_IsTrue(object);
    *flag = truth > 0;
    return truth >= 0;
}

static bool get_table(PyObject *rows, PyObject *dtype, PyObject *dim, Lookup *table) {
    static const char *const names[] = {"fp32", "fp16", "int8", "int4"};
    static const char bad_dim[] = "dim does not fit the rows";
    if (!get_array(rows, &table->rows, "rows", 2, "B")) return false;
    int kind = PyUnicode_Check(dtype) ? 0 : 4;
    while (kind < 4 && PyUnicode_CompareWithASCIIString(dtype, names[kind])) kind++;
    if (!require(kind < 4, "dtype must be fp32, fp16, int8 or int4")) return false;
    table->dtype = kind;
    size_t bytes = table->rows.shape[1], codes = bytes < HEADER_BYTES ? 0 : bytes - HEADER_BYTES;
    size_t room[] = {bytes / 4, bytes / 2, codes, 2 * codes};
    return get_size(dim, &table->dim, bad_dim) &&
           require(table->dim >= 1 && table->dim <= room[kind], bad_dim);
}

static bool get_lookup(PyObject *fields, size_t bags, const Py_buffer *out, Lookup *lookup) {
    static const char bad_key[] = "a key is out of range";
    static const char bad_column[] = "a lookup's columns are outside out";
    size_t batch = out->shape[0], width = out->shape[1];
#define FIELD(i) PyTuple_GetItem(fields, i)
    return require(PyTuple_Check(fields) && PyTuple_Size(fields) == 7, "not a TableLookup") &&
           get_table(FIELD(0), FIELD(1), FIELD(2), lookup) &&
           get_size(FIELD(3), &lookup->key, bad_key) &&
           require(!batch || lookup->key < bags / batch, bad_key) &&
           get_size(FIELD(4), &lookup->column, bad_column) &&
           require(lookup->dim <= width && lookup->column <= width - lookup->dim, bad_column) &&
           get_flag(FIELD(5), &lookup->is_mean) && get_flag(FIELD(6), &lookup->is_weighted);
#undef FIELD
}

static PyObject *pool(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"lookups", "ids", "lengths", "weights", "out", NULL};
    PyObject *lookups_arg, *ids_arg, *lengths_arg, *weights_arg, *out_arg, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOOO:pool", names, &lookups_arg, &ids_arg,
                                     &lengths_arg, &weights_arg, &out_arg))
        return NULL;
    PyObject *items = PySequence_Tuple(lookups_arg);
    if (!items) return NULL;
    size_t count = PyTuple_Size(items);
    Py_buffer ids = {0}, lengths = {0}, weights = {0}, out = {0};
    Lookup *lookups = PyMem_Calloc(count, sizeof *lookups);
    if (!lookups) {
        Py_DECREF(items);
        return PyErr_NoMemory();
    }
    if (!get_array(ids_arg, &ids, "ids", 1, "ilq") ||
        !get_array(lengths_arg, &lengths, "lengths", 1, "ilq") || !get_out(out_arg, &out))
        goto done;
    if (weights_arg != Py_None &&
        !(get_array(weights_arg, &weights, "weights", 1, "f") &&
          require(weights.shape[0] == ids.shape[0], "weights must be as many as ids")))
        goto done;
    size_t batch = out.shape[0], bags = lengths.shape[0];
    if (!require(batch ? bags % batch == 0 : !bags, "lengths must hold a whole batch for each key"))
        goto done;
    /* An upper bound, since the lengths are not yet read: any key may have all the ids. */
    double values = (double)VALUES_PER_INDEX * bags, widest = 0;
    for (size_t i = 0; i < count; i++) {
        if (!get_lookup(PyTuple_GetItem(items, i), bags, &out, &lookups[i])) goto done;
        values += (double)lookups[i].dim * batch;
        /* Lookups that share a key each go over its ids. */
        double per_id = 0;
        for (size_t j = 0; j <= i && values < TINY_VALUES; j++)
            if (lookups[j].key == lookups[i].key) per_id += lookups[j].dim + VALUES_PER_INDEX;
        if (per_id > widest) widest = per_id;
    }
    bool finite = true;
    PyThreadState *state = values + widest * ids.shape[0] < TINY_VALUES ? NULL : PyEval_SaveThread();
    const char *error = pool_all(lookups, count, &ids, &lengths, weights.buf, &out, &finite);
    if (state) PyEval_RestoreThread(state);
    answer = result(error, finite);
done:
    for (size_t i = 0; i < count; i++) PyBuffer_Release(&lookups[i].rows);
    PyMem_Free(lookups);
    PyBuffer_Release(&ids);
    PyBuffer_Release(&lengths);
    PyBuffer_Release(&weights);
    PyBuffer_Release(&out);
    Py_DECREF(items);
    return answer;
}

static PyObject *gather(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"rows", "dtype", "dim", "ids", "out", NULL};
    PyObject *rows, *dtype, *dim, *ids_arg, *out_arg, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOOO:gather", names, &rows, &dtype, &dim,
                                     &ids_arg, &out_arg))
        return NULL;
    Lookup table = {0};
    Py_buffer ids = {0}, out = {0};
    if (get_array(ids_arg, &ids, "ids", 1, "ilq") && get_out(out_arg, &out) &&
        get_table(rows, dtype, dim, &table) &&
        require(out.shape[0] == ids.shape[0] && (size_t)out.shape[1] == table.dim,
                "out must be [len(ids), dim]")) {
        double values = (double)ids.shape[0] * (table.dim + VALUES_PER_INDEX);
        bool finite = true;
        PyThreadState *state = values < TINY_VALUES ? NULL : PyEval_SaveThread();
        const char *error = gather_all(&table, &ids, &out, &finite);
        if (state) PyEval_RestoreThread(state);
        answer = result(error, finite);
    }
    PyBuffer_Release(&table.rows);
    PyBuffer_Release(&ids);
    PyBuffer_Release(&out);
    return answer;
}

static int choose_instructions(PyObject *module) {
#ifdef HAVE_AVX2
    if (avx2_is_usable()) pool_run = pool_avx2;
#endif
    const char *name = pool_run == pool_portable ? "portable" : "avx2";
    return PyModule_AddStringConstant(module, "INSTRUCTIONS", name);
}

static PyMethodDef methods[] = {
    {"pool", (PyCFunction)(void (*)(void))pool, METH_VARARGS | METH_KEYWORDS, "See twin.pool."},
    {"gather", (PyCFunction)(void (*)(void))gather, METH_VARARGS | METH_KEYWORDS, "See twin.gather."},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)choose_instructions}, {0, NULL}};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_rows", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__rows(void) { return PyModuleDef_Init(&definition); }
