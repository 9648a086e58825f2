/* Checking, bucketing, joining and merging bags, as twin_bags.py defines them. */
#include "module.h"

#define NO_LIMIT UINT64_MAX

static const char BAD_BAGS[] = "the lengths, offsets or keys do not fit the arrays";

INLINE void store(const Py_buffer *array, size_t i, uint64_t value) {
    uint32_t narrow = (uint32_t)value;
    if (array->itemsize == 8) memcpy((char *)array->buf + 8 * i, &value, 8);
    else memcpy((char *)array->buf + 4 * i, &narrow, 4);
}

/* Not volatile, so that it vectorises. No memory is reached through what it reads. */
static bool all_below(const Py_buffer *ids, size_t start, size_t stop, uint64_t limit) {
    typedef const uint32_t __attribute__((aligned(1), may_alias)) Narrow;
    typedef const uint64_t __attribute__((aligned(1), may_alias)) Wide;
    if (start == stop || limit == NO_LIMIT) return true;
    if (!limit) return false;
    /* An id is in range if neither it nor `last - id` has its sign bit set. */
    if (ids->itemsize == 4) {
        uint32_t last = limit > INT32_MAX ? INT32_MAX : limit - 1, signs = 0;
        Narrow *values = ids->buf;
        for (size_t i = start; i < stop; i++) signs |= values[i] | (last - values[i]);
        return !(signs >> 31);
    }
    uint64_t last = limit > INT64_MAX ? INT64_MAX : limit - 1, signs = 0;
    Wide *values = ids->buf;
    for (size_t i = start; i < stop; i++) signs |= values[i] | (last - values[i]);
    return !(signs >> 63);
}

static bool bags_are_valid(const Py_buffer *ids, const Py_buffer *lengths, const Py_buffer *limits,
                           const Py_buffer *offsets) {
    size_t count = ids->shape[0], keys = limits->obj ? limits->shape[0] : 1, total = 0;
    size_t batch = keys ? lengths->shape[0] / keys : 0;
    if (offsets->obj) store(offsets, 0, 0);
    for (size_t key = 0, b = 0; key < keys; key++) {
        size_t first = total;
        for (size_t stop = b + batch; b < stop; b++) {
            uint64_t length = item(lengths, b);
            if (length > count - total) return false;
            total += length;
            if (offsets->obj) store(offsets, b + 1, total);
        }
        if (limits->obj && !all_below(ids, first, total, item(limits, key))) return false;
    }
    return total == count;
}

PyObject *check_bags(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"ids", "lengths", "limits", "offsets", NULL};
    PyObject *ids_arg, *lengths_arg, *limits_arg = Py_None, *offsets_arg = Py_None, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OO|OO:check_bags", names, &ids_arg,
                                     &lengths_arg, &limits_arg, &offsets_arg))
        return NULL;
    Py_buffer ids = {0}, lengths = {0}, limits = {0}, offsets = {0};
    if (!get_array(ids_arg, &ids, "ids", 1, "ilq") ||
        !get_array(lengths_arg, &lengths, "lengths", 1, "ilq"))
        goto done;
    size_t bags = lengths.shape[0];
    if (limits_arg != Py_None &&
        !(get_array(limits_arg, &limits, "limits", 1, "LQ") &&
          require(limits.shape[0] ? bags % limits.shape[0] == 0 : !bags, BAD_BAGS)))
        goto done;
    if (offsets_arg != Py_None &&
        !(get_writable(offsets_arg, &offsets, "offsets", 1, "i") &&
          require((size_t)offsets.shape[0] == bags + 1 && ids.shape[0] <= INT32_MAX, BAD_BAGS)))
        goto done;
    PyThreadState *state = release_gil_for(bags + (limits.obj ? ids.shape[0] / 4 : 0));
    bool is_valid = bags_are_valid(&ids, &lengths, &limits, &offsets);
    if (state) PyEval_RestoreThread(state);
    answer = PyBool_FromLong(is_valid);
done:
    release_all((Py_buffer *[]){&ids, &lengths, &limits, &offsets, NULL});
    return answer;
}

typedef struct {
    Py_buffer ids, lengths, weights;
} Bags;

static bool get_ids(PyObject *ids, PyObject *weights, Bags *bags, bool is_output) {
    bool (*get)(PyObject *, Py_buffer *, const char *, int, const char *) =
        is_output ? get_writable : get_array;
    return get(ids, &bags->ids, "ids", 1, "ilq") &&
           (weights == Py_None ||
            (get(weights, &bags->weights, "weights", 1, "f") &&
             require(bags->weights.shape[0] == bags->ids.shape[0],
                     "weights must be as many as ids")));
}

static bool get_bags(PyObject *arrays, Bags *bags, bool is_output) {
    if (!require(PyTuple_Check(arrays) && PyTuple_Size(arrays) == 3, "not (ids, lengths, weights)"))
        return false;
    PyObject *lengths = PyTuple_GetItem(arrays, 1);
    return get_ids(PyTuple_GetItem(arrays, 0), PyTuple_GetItem(arrays, 2), bags, is_output) &&
           (is_output ? get_writable : get_array)(lengths, &bags->lengths, "lengths", 1, "ilq");
}

static void release_bags(Bags *bags) {
    release_all((Py_buffer *[]){&bags->ids, &bags->lengths, &bags->weights, NULL});
}

/* Here and in `copy_ids`, both ranges have been checked. */
INLINE void copy_weights(const Bags *source, size_t start, size_t count, const Bags *out,
                         size_t at) {
    if (!out->weights.obj || !count) return;
    memmove((char *)out->weights.buf + 4 * at, (char *)source->weights.buf + 4 * start, 4 * count);
}

static void copy_ids(const Bags *source, size_t start, size_t count, const Bags *out, size_t at) {
    size_t size = source->ids.itemsize;
    const char *from = (const char *)source->ids.buf + size * start;
    char *to = (char *)out->ids.buf + out->ids.itemsize * at;
    if ((Py_ssize_t)size == out->ids.itemsize) {
        memmove(to, from, size * count);
    } else if (size == 8) {
        for (size_t i = 0; i < count; i++) memcpy(to + 4 * i, from + 8 * i, 4);
    } else {
        for (size_t i = 0; i < count; i++) store(&out->ids, at + i, index_at(from, false, i));
    }
    copy_weights(source, start, count, out, at);
}

/* The ids that were kept, or -1. */
static Py_ssize_t take_all(const Bags *source, const Py_buffer *offsets, const Py_buffer *picks,
                           const Bags *out) {
    size_t count = picks->shape[0], batch = out->lengths.shape[0] / count, kept = 0;
    size_t bags = offsets->shape[0] - 1, num_ids = source->ids.shape[0], room = out->ids.shape[0];
    for (size_t p = 0; p < count && batch; p++) {
        uint64_t key = item(picks, 3 * p), first_row = item(picks, 3 * p + 1);
        uint64_t num_rows = item(picks, 3 * p + 2);
        if (key >= bags / batch) return -1;
        uint64_t first = item(offsets, key * batch), start = first;
        for (size_t b = 0; b < batch; b++) {
            uint64_t stop = item(offsets, key * batch + b + 1);
            if (start > stop || stop > num_ids) return -1;
            size_t before = kept;
            if (num_rows != NO_LIMIT) {
                if (stop - start > room - kept) return -1;
                /* Every id is written, and only a kept one is stepped past, so nothing branches. */
                for (size_t i = start; i < stop; i++) {
                    uint64_t row = item(&source->ids, i) - first_row;
                    store(&out->ids, kept, row);
                    copy_weights(source, i, 1, out, kept);
                    kept += row < num_rows;
                }
            }
            size_t length = num_rows == NO_LIMIT ? stop - start : kept - before;
            store(&out->lengths, p * batch + b, length);
            start = stop;
        }
        if (num_rows == NO_LIMIT) {
            if (start - first > room - kept) return -1;
            copy_ids(source, first, start - first, out, kept);
            kept += start - first;
        }
    }
    return kept;
}

PyObject *take_bags(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"ids", "offsets", "weights", "picks", "out", NULL};
    PyObject *ids, *offsets_arg, *weights, *picks_arg, *out_arg, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOOO:take_bags", names, &ids, &offsets_arg,
                                     &weights, &picks_arg, &out_arg))
        return NULL;
    Bags source = {0}, out = {0};
    Py_buffer offsets = {0}, picks = {0};
    if (get_ids(ids, weights, &source, false) &&
        get_array(offsets_arg, &offsets, "offsets", 1, "ilq") &&
        get_array(picks_arg, &picks, "picks", 2, "ilq") && get_bags(out_arg, &out, true) &&
        require(offsets.shape[0] && picks.shape[0] && picks.shape[1] == 3 &&
                    out.lengths.shape[0] % picks.shape[0] == 0 &&
                    (source.weights.obj || !out.weights.obj),
                BAD_BAGS)) {
        PyThreadState *state = release_gil_for(out.lengths.shape[0] + out.ids.shape[0] / 4);
        Py_ssize_t kept = take_all(&source, &offsets, &picks, &out);
        if (state) PyEval_RestoreThread(state);
        if (require(kept >= 0, BAD_BAGS)) answer = PyLong_FromSsize_t(kept);
    }
    release_bags(&source);
    release_bags(&out);
    release_all((Py_buffer *[]){&offsets, &picks, NULL});
    return answer;
}

/* `used` starts as zeros: the ids of each member that have been copied. */
static bool join_all(const Bags *members, size_t *used, size_t count, size_t keys,
                     const Bags *out) {
    size_t bag = 0, at = 0;
    for (size_t key = 0; key < keys; key++) {
        for (size_t m = 0; m < count; m++) {
            size_t batch = members[m].lengths.shape[0] / keys, total = 0;
            size_t left = members[m].ids.shape[0] - used[m];
            for (size_t b = key * batch; b < (key + 1) * batch; b++) {
                uint64_t length = item(&members[m].lengths, b);
                if (length > left - total) return false;
                total += length;
                store(&out->lengths, bag++, length);
            }
            copy_ids(&members[m], used[m], total, out, at);
            used[m] += total;
            at += total;
        }
    }
    return at == (size_t)out->ids.shape[0];
}

PyObject *join_bags(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"members", "keys", "out", NULL};
    PyObject *members_arg, *keys_arg, *out_arg, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOO:join_bags", names, &members_arg, &keys_arg,
                                     &out_arg))
        return NULL;
    PyObject *items = PySequence_Tuple(members_arg);
    if (!items) return NULL;
    size_t count = PyTuple_Size(items), keys, bags = 0, ids = 0;
    Bags *members = PyMem_Calloc(count, sizeof *members), out = {0};
    size_t *used = PyMem_Calloc(count, sizeof *used);
    if (!members || !used) {
        PyErr_NoMemory();
        goto done;
    }
    if (!get_size(keys_arg, &keys, BAD_BAGS) || !require(keys, BAD_BAGS) ||
        !get_bags(out_arg, &out, true))
        goto done;
    for (Bags *each = members; each < members + count; each++) {
        if (!get_bags(PyTuple_GetItem(items, each - members), each, false) ||
            !require(each->lengths.shape[0] % keys == 0 && each->ids.itemsize <= out.ids.itemsize &&
                         (each->weights.obj || !out.weights.obj || !each->ids.shape[0]),
                     BAD_BAGS))
            goto done;
        bags += each->lengths.shape[0];
        ids += each->ids.shape[0];
    }
    if (!require(bags == (size_t)out.lengths.shape[0] && ids == (size_t)out.ids.shape[0], BAD_BAGS))
        goto done;
    PyThreadState *state = release_gil_for(bags + ids / 4);
    bool fits = !bags ? !ids : join_all(members, used, count, keys, &out);
    if (state) PyEval_RestoreThread(state);
    if (require(fits, BAD_BAGS)) answer = Py_NewRef(Py_None);
done:
    for (size_t m = 0; members && m < count; m++) release_bags(&members[m]);
    release_bags(&out);
    PyMem_Free(members);
    PyMem_Free(used);
    Py_DECREF(items);
    return answer;
}

static bool scatter_all(const Py_buffer *block, const Py_buffer *lengths, const Py_buffer *columns,
                        const Py_buffer *out, bool adds) {
    typedef float __attribute__((aligned(1), may_alias)) Float;
    size_t batch = out->shape[0], width = out->shape[1], dim = block->shape[1];
    size_t size = out->itemsize, row = 0;
    for (size_t sample = 0; sample < batch; sample++) {
        for (size_t p = 0; p < (size_t)columns->shape[0]; p++) {
            if (!item(lengths, p * batch + sample)) continue;
            uint64_t column = item(columns, p);
            if (row == (size_t)block->shape[0] || dim > width || column > width - dim) return false;
            char *to = (char *)out->buf + (sample * width + column) * size;
            const char *from = (char *)block->buf + row++ * dim * size;
            if (!adds) memmove(to, from, dim * size);
            else for (size_t c = 0; c < dim; c++) ((Float *)to)[c] += ((const Float *)from)[c];
        }
    }
    return row == (size_t)block->shape[0];
}

PyObject *scatter(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"block", "lengths", "columns", "out", "adds", NULL};
    PyObject *block_arg, *lengths_arg, *columns_arg, *out_arg, *answer = NULL;
    int adds;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOOp:scatter", names, &block_arg, &lengths_arg,
                                     &columns_arg, &out_arg, &adds))
        return NULL;
    Py_buffer block = {0}, lengths = {0}, columns = {0}, out = {0};
    if (get_writable(out_arg, &out, "out", 2, adds ? "f" : "fB") &&
        get_array(block_arg, &block, "block", 2, out.itemsize == 4 ? "f" : "B") &&
        get_array(lengths_arg, &lengths, "lengths", 1, "ilq") &&
        get_array(columns_arg, &columns, "columns", 1, "ilq") &&
        require(columns.shape[0] && lengths.shape[0] % columns.shape[0] == 0 &&
                    lengths.shape[0] / columns.shape[0] == out.shape[0],
                BAD_BAGS)) {
        PyThreadState *state = release_gil_for(block.len / 4 + lengths.shape[0]);
        bool fits = scatter_all(&block, &lengths, &columns, &out, adds);
        if (state) PyEval_RestoreThread(state);
        if (require(fits, BAD_BAGS)) answer = Py_NewRef(Py_None);
    }
    release_all((Py_buffer *[]){&block, &lengths, &columns, &out, NULL});
    return answer;
}
