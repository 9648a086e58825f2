/* Mixing keys and finding their rows, as twin_keys.py defines it. */
#include "module.h"

#define NOT_FOUND (-1)
/* This many keys wait for memory at once. */
#define BLOCK 64
/* Nearly every bucket is shorter. A search of fixed length has no branch to mispredict. */
#define WINDOW 16

static const char BAD_KEYS[] = "the bounds or indexes do not fit the keys";

typedef uint64_t __attribute__((aligned(1), may_alias)) Word;
typedef int32_t __attribute__((aligned(1), may_alias)) Row;

PyObject *mix_keys(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"keys", "out", NULL};
    PyObject *keys_arg, *out_arg, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO:mix_keys", names, &keys_arg, &out_arg))
        return NULL;
    Py_buffer keys = {0}, out = {0};
    if (get_array(keys_arg, &keys, "keys", 1, "ilq") && get_writable(out_arg, &out, "out", 1, "lq") &&
        require(out.itemsize == 8 && out.shape[0] == keys.shape[0], BAD_KEYS)) {
        size_t count = keys.shape[0];
        bool is_wide = keys.itemsize == 8;
        const void *from = keys.buf;
        Word *to = out.buf;
        PyThreadState *state = release_gil_for(count);
        for (size_t i = 0; i < count; i++) {
            uint64_t key = index_at(from, is_wide, i);
            key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9u;
            key = (key ^ key >> 27) * 0x94D049BB133111EBu;
            to[i] = key ^ key >> 31;
        }
        if (state) PyEval_RestoreThread(state);
        answer = Py_NewRef(Py_None);
    }
    release_all((Py_buffer *[]){&keys, &out, NULL});
    return answer;
}

typedef struct {
    Py_buffer keys, directory, rows;
    size_t first;
} Index;

static bool get_index(PyObject *fields, Index *index) {
    if (!require(PyTuple_Check(fields) && PyTuple_Size(fields) == 4, "not a KeyIndex")) return false;
    PyObject *rows = PyTuple_GetItem(fields, 3);
    if (!get_array(PyTuple_GetItem(fields, 0), &index->keys, "keys", 1, "LQ") ||
        !get_array(PyTuple_GetItem(fields, 1), &index->directory, "directory", 1, "lq") ||
        !get_size(PyTuple_GetItem(fields, 2), &index->first, BAD_KEYS) ||
        (rows != Py_None && !get_array(rows, &index->rows, "rows", 1, "i")))
        return false;
    Py_ssize_t count = index->keys.shape[0], buckets = index->directory.shape[0] - 1;
    return require(index->keys.itemsize == 8 && index->directory.itemsize == 8 &&
                       count <= INT32_MAX && buckets > 0 && !(buckets & (buckets - 1)) &&
                       (rows == Py_None || index->rows.shape[0] == count),
                   BAD_KEYS);
}

/* The directory is not trusted: whatever it says is taken to a position among our keys. */
INLINE size_t clamp(uint64_t offset, size_t first, size_t count) {
    return offset < first ? 0 : offset - first > count ? count : offset - first;
}

/* The last position in a run of `length` keys, at least one, whose key is not above `key`. */
INLINE size_t search(const Word *keys, size_t at, size_t length, uint64_t key) {
    for (; length > 1; length -= length / 2) at += keys[at + length / 2] <= key ? length / 2 : 0;
    return at;
}

static void find_block(const Index *index, const Word *wanted, Row *rows, size_t size) {
    const Word *keys = index->keys.buf, *directory = index->directory.buf;
    const Row *own_rows = index->rows.buf;
    size_t count = index->keys.shape[0], first = index->first, open = 0;
    int shift = 63 - __builtin_ctzll(index->directory.shape[0] - 1);
    size_t at[BLOCK], low[BLOCK], high[BLOCK];
    for (size_t i = 0; i < size; i++) {
        at[open] = i;
        open += rows[i] == NOT_FOUND;
    }
    for (size_t n = 0; n < open; n++) {
        low[n] = wanted[at[n]] >> 1 >> shift;
        __builtin_prefetch(directory + low[n]);
    }
    for (size_t n = 0; n < open; n++) {
        high[n] = clamp(directory[low[n] + 1], first, count);
        low[n] = clamp(directory[low[n]], first, count);
        __builtin_prefetch(keys + low[n]);
        __builtin_prefetch(keys + low[n] + WINDOW / 2);
    }
    for (size_t n = 0; n < open; n++) {
        if (low[n] >= high[n]) continue;
        uint64_t key = wanted[at[n]];
        size_t length = high[n] - low[n];
        size_t found = length <= WINDOW && count - low[n] >= WINDOW
                           ? search(keys, low[n], WINDOW, key)
                           : search(keys, low[n], length, key);
        if (keys[found] == key) rows[at[n]] = own_rows ? own_rows[found] : (int32_t)found;
    }
}

/* The keys that have no row, or -1. */
static Py_ssize_t find_all(const Index *indexes, const Py_buffer *mixed, const Py_buffer *bounds,
                           Row *rows) {
    size_t count = mixed->shape[0], start = 0, missing = 0;
    if (item(bounds, 0)) return -1;
    for (Py_ssize_t i = 1; i < bounds->shape[0]; i++) {
        uint64_t stop = item(bounds, i);
        if (stop < start || stop > count) return -1;
        for (size_t at = start; at < stop && indexes[i - 1].keys.shape[0]; at += BLOCK) {
            size_t size = stop - at < BLOCK ? stop - at : BLOCK;
            find_block(&indexes[i - 1], (Word *)mixed->buf + at, rows + at, size);
        }
        start = stop;
    }
    for (size_t i = 0; i < count; i++) missing += rows[i] == NOT_FOUND;
    return start == count ? (Py_ssize_t)missing : -1;
}

PyObject *find_keys(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"indexes", "mixed", "bounds", "rows", NULL};
    PyObject *indexes_arg, *mixed_arg, *bounds_arg, *rows_arg, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOO:find_keys", names, &indexes_arg,
                                     &mixed_arg, &bounds_arg, &rows_arg))
        return NULL;
    PyObject *items = PySequence_Tuple(indexes_arg);
    if (!items) return NULL;
    Py_ssize_t count = PyTuple_Size(items);
    Py_buffer mixed = {0}, bounds = {0}, rows = {0};
    Index *indexes = PyMem_Calloc(count, sizeof *indexes);
    if (!indexes) {
        PyErr_NoMemory();
        goto done;
    }
    if (!get_array(mixed_arg, &mixed, "mixed", 1, "lq") ||
        !get_array(bounds_arg, &bounds, "bounds", 1, "ilq") ||
        !get_writable(rows_arg, &rows, "rows", 1, "i") ||
        !require(mixed.itemsize == 8 && rows.shape[0] == mixed.shape[0] &&
                     bounds.shape[0] == count + 1,
                 BAD_KEYS))
        goto done;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!get_index(PyTuple_GetItem(items, i), &indexes[i])) goto done;
    PyThreadState *state = release_gil_for((double)mixed.shape[0] * VALUES_PER_INDEX / 4);
    Py_ssize_t missing = find_all(indexes, &mixed, &bounds, rows.buf);
    if (state) PyEval_RestoreThread(state);
    if (require(missing >= 0, BAD_KEYS)) answer = PyLong_FromSsize_t(missing);
done:
    for (Index *each = indexes; indexes && each < indexes + count; each++)
        release_all((Py_buffer *[]){&each->keys, &each->directory, &each->rows, NULL});
    release_all((Py_buffer *[]){&mixed, &bounds, &rows, NULL});
    PyMem_Free(indexes);
    Py_DECREF(items);
    return answer;
}
