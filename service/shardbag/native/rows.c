/* `pool`, `gather` and `place`, as twin_rows.py defines them.
 * This file checks, and kernels.h computes. */
#include "module.h"

#include "kernels.h"

/* Rows are found this many at a time, or a whole bag's if that is longer. */
#define RUN_IDS 256
/* A block is placed a few samples at a time, so that it is read and written nearly in order. */
#define PLACED_SAMPLES 4

typedef struct {
    Py_buffer rows;
    Dtype dtype;
    size_t dim, key, column;
    bool is_mean, is_weighted;
} Lookup;

static const char BAD_ID[] = "an id is out of range";
static const char NO_MEMORY[] = "out of memory";
static bool (*pool_run)(const Run *) = pool_portable;

static bool find_rows(const Py_buffer *table, const Py_buffer *ids, size_t first, size_t count,
                      const uint8_t **found) {
    const uint8_t *base = table->buf;
    const void *array = ids->buf;
    size_t num_rows = table->shape[0], stride = table->shape[1];
    bool is_wide = ids->itemsize == 8;
    for (size_t i = 0; i < count; i++) {
        uint64_t id = index_at(array, is_wide, first + i);
        if (id >= num_rows) return false;
        found[i] = base + id * stride;
        if (i < ROWS_AHEAD) prefetch_row(found[i], stride);
    }
    return true;
}

static size_t largest_dim(Dtype dtype, size_t bytes) {
    size_t codes = bytes < HEADER_BYTES ? 0 : bytes - HEADER_BYTES;
    return (size_t[]){bytes / 4, bytes / 2, codes, 2 * codes}[dtype];
}

/* What runs without the GIL returns its error, or NULL. */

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
            .offsets = offsets + start, .rows = rows,
            .weights = weights ? weights + 4 * first : NULL,
            .out = (uint8_t *)out->buf + start * stride + lookup->column * out->itemsize,
            .row_bytes = lookup->rows.shape[1], .out_stride = stride,
            .is_mean = lookup->is_mean, .is_half = out->itemsize == 2});
    }
    return NULL;
}

static const char *pool_all(const Lookup *lookups, size_t count, const Py_buffer *ids,
                            const Py_buffer *lengths, const uint8_t *weights, const Py_buffer *out,
                            bool *finite) {
    size_t bags = lengths->shape[0], num_ids = ids->shape[0], total = 0, longest = RUN_IDS;
    size_t *offsets =
        bags < SIZE_MAX / sizeof *offsets ? malloc((bags + 1) * sizeof *offsets) : NULL;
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

/* Writes the values of at most RUN_IDS rows, `stride` bytes apart. `row_bytes` are prefetched. */
static bool unpack(Dtype dtype, size_t dim, const uint8_t **rows, size_t count,
                   size_t row_bytes, uint8_t *to, size_t stride, bool is_half) {
    if (dtype == (is_half ? FP16 : FP32)) {
        bool finite = true;
        for (size_t i = 0; i < count; i++, to += stride) {
            if (i + ROWS_AHEAD < count) prefetch_row(rows[i + ROWS_AHEAD], row_bytes);
            memmove(to, rows[i], dim * (is_half ? 2 : 4));
            if (is_half) finite &= halves_are_finite(to, dim);
        }
        return finite;
    }
    size_t offsets[RUN_IDS + 1];
    for (size_t i = 0; i <= count; i++) offsets[i] = i;
    return pool_run(&(Run){.dtype = dtype, .dim = dim, .bags = count, .offsets = offsets,
                           .rows = rows, .row_bytes = row_bytes, .out = to, .out_stride = stride,
                           .is_half = is_half});
}

static const char *gather_all(const Lookup *table, const Py_buffer *ids, const Py_buffer *out,
                              bool *finite) {
    const uint8_t *rows[RUN_IDS];
    size_t num_ids = ids->shape[0], stride = table->dim * out->itemsize;
    for (size_t first = 0; first < num_ids; first += RUN_IDS) {
        size_t count = num_ids - first < RUN_IDS ? num_ids - first : RUN_IDS;
        uint8_t *to = (uint8_t *)out->buf + first * stride;
        if (!find_rows(&table->rows, ids, first, count, rows)) return BAD_ID;
        *finite &= unpack(table->dtype, table->dim, rows, count, table->rows.shape[1], to, stride,
                          out->itemsize == 2);
    }
    return NULL;
}

static const char *place_all(const Py_buffer *block, Dtype dtype, const Py_buffer *spans,
                             const Py_buffer *out, bool *finite) {
    const uint8_t *rows[PLACED_SAMPLES];
    size_t batch = out->shape[0], width = out->shape[1], stride = width * out->itemsize;
    size_t bytes = block->shape[1];
    for (size_t first = 0; first < batch; first += PLACED_SAMPLES) {
        size_t count = batch - first < PLACED_SAMPLES ? batch - first : PLACED_SAMPLES;
        for (size_t s = 0; s < (size_t)spans->shape[0]; s++) {
            uint64_t offset = item(spans, 3 * s), dim = item(spans, 3 * s + 1);
            uint64_t column = item(spans, 3 * s + 2);
            if (offset > bytes || !dim || dim > largest_dim(dtype, bytes - offset) ||
                dim > width || column > width - dim)
                return "a span is outside the block or out";
            for (size_t i = 0; i < count; i++)
                rows[i] = (uint8_t *)block->buf + (first + i) * bytes + offset;
            uint8_t *to = (uint8_t *)out->buf + first * stride + column * out->itemsize;
            *finite &= unpack(dtype, dim, rows, count, 0, to, stride, out->itemsize == 2);
        }
    }
    return NULL;
}

static PyObject *result(const char *error, bool finite) {
    if (error == NO_MEMORY) return PyErr_NoMemory();
    return require(!error, error) ? PyBool_FromLong(finite) : NULL;
}

static bool get_out(PyObject *object, Py_buffer *out) {
    return get_writable(object, out, "out", 2, "fe");
}

static bool get_dtype(PyObject *name, Dtype *dtype) {
    static const char *const names[] = {"fp32", "fp16", "int8", "int4"};
    int kind = PyUnicode_Check(name) ? 0 : 4;
    while (kind < 4 && PyUnicode_CompareWithASCIIString(name, names[kind])) kind++;
    *dtype = kind % 4;
    return require(kind < 4, "dtype must be fp32, fp16, int8 or int4");
}

static bool get_table(PyObject *rows, PyObject *dtype, PyObject *dim, Lookup *table) {
    static const char bad_dim[] = "dim does not fit the rows";
    return get_array(rows, &table->rows, "rows", 2, "B") && get_dtype(dtype, &table->dtype) &&
           get_size(dim, &table->dim, bad_dim) &&
           require(table->dim && table->dim <= largest_dim(table->dtype, table->rows.shape[1]),
                   bad_dim);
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

PyObject *pool(PyObject *module, PyObject *args, PyObject *kwargs) {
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
    PyThreadState *state = release_gil_for(values + widest * ids.shape[0]);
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

PyObject *gather(PyObject *module, PyObject *args, PyObject *kwargs) {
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
        PyThreadState *state = release_gil_for(values);
        const char *error = gather_all(&table, &ids, &out, &finite);
        if (state) PyEval_RestoreThread(state);
        answer = result(error, finite);
    }
    PyBuffer_Release(&table.rows);
    PyBuffer_Release(&ids);
    PyBuffer_Release(&out);
    return answer;
}

PyObject *place(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"block", "dtype", "spans", "out", NULL};
    PyObject *block_arg, *dtype_arg, *spans_arg, *out_arg, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOO:place", names, &block_arg, &dtype_arg,
                                     &spans_arg, &out_arg))
        return NULL;
    Py_buffer block = {0}, spans = {0}, out = {0};
    Dtype dtype;
    if (get_array(block_arg, &block, "block", 2, "B") && get_dtype(dtype_arg, &dtype) &&
        get_array(spans_arg, &spans, "spans", 2, "ilq") && get_out(out_arg, &out) &&
        require(spans.shape[1] == 3 && block.shape[0] == out.shape[0],
                "spans must have three columns, and out as many rows as the block")) {
        bool finite = true;
        PyThreadState *state = release_gil_for(block.len / 4);
        const char *error = place_all(&block, dtype, &spans, &out, &finite);
        if (state) PyEval_RestoreThread(state);
        answer = result(error, finite);
    }
    PyBuffer_Release(&block);
    PyBuffer_Release(&spans);
    PyBuffer_Release(&out);
    return answer;
}

PyObject *are_finite(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"halves", NULL};
    PyObject *halves_arg, *answer = NULL;
    Py_buffer halves = {0};
    if (PyArg_ParseTupleAndKeywords(args, kwargs, "O:are_finite", names, &halves_arg) &&
        get_array(halves_arg, &halves, "halves", 2, "e")) {
        PyThreadState *state = release_gil_for(halves.len / 16);
        bool finite = halves_are_finite(halves.buf, halves.len / 2);
        if (state) PyEval_RestoreThread(state);
        answer = PyBool_FromLong(finite);
    }
    PyBuffer_Release(&halves);
    return answer;
}

const char *choose_instructions(void) {
#ifdef HAVE_AVX2
    if (avx2_is_usable()) pool_run = pool_avx2;
#endif
    return pool_run == pool_portable ? "portable" : "avx2";
}
