/* A shard's passes over a call's ids, as twin_places.py defines them. */
#include "module.h"

typedef uint32_t __attribute__((aligned(1), may_alias)) Word;

static const char BAD_RUNS[] = "the runs do not fit the arrays";

/* One loop that vectorises. It is the copy that is checked, since only the copy is used. */
static bool copy_below(const Word *restrict from, Word *restrict to, size_t count, uint64_t limit) {
    /* An id is in range if neither it nor `last - id` has its sign bit set. */
    uint32_t last = limit > INT32_MAX ? INT32_MAX : limit - 1, signs = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t id = to[i] = from[i];
        signs |= id | (last - id);
    }
    return !count || (limit && !(signs >> 31));
}

/* 1 if every id is in range, 0 if not, and -1 if the runs do not fit. */
static int copy_all(const Py_buffer *values, const Py_buffer *starts, const Py_buffer *stops,
                    const Py_buffer *limits, const Py_buffer *out) {
    size_t at = 0, room = out->shape[0];
    bool is_inside = true;
    for (size_t run = 0; run < (size_t)starts->shape[0]; run++) {
        uint64_t start = item(starts, run), stop = item(stops, run);
        if (start > stop || stop > (size_t)values->shape[0] || stop - start > room - at) return -1;
        const Word *from = (Word *)values->buf + start;
        Word *to = (Word *)out->buf + at;
        if (limits->obj) is_inside &= copy_below(from, to, stop - start, item(limits, run));
        else memmove(to, from, 4 * (stop - start));
        at += stop - start;
    }
    return at == room ? is_inside : -1;
}

PyObject *copy_runs(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"values", "starts", "stops", "limits", "out", NULL};
    PyObject *values_arg, *starts_arg, *stops_arg, *limits_arg, *out_arg, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOOO:copy_runs", names, &values_arg,
                                     &starts_arg, &stops_arg, &limits_arg, &out_arg))
        return NULL;
    Py_buffer values = {0}, starts = {0}, stops = {0}, limits = {0}, out = {0};
    if (get_array(values_arg, &values, "values", 1, "i") &&
        get_array(starts_arg, &starts, "starts", 1, "ilq") &&
        get_array(stops_arg, &stops, "stops", 1, "ilq") &&
        (limits_arg == Py_None || get_array(limits_arg, &limits, "limits", 1, "LQ")) &&
        get_writable(out_arg, &out, "out", 1, "i") &&
        require(stops.shape[0] == starts.shape[0] &&
                    (!limits.obj || limits.shape[0] == starts.shape[0]),
                BAD_RUNS)) {
        PyThreadState *state = release_gil_for(out.shape[0] / 4);
        int outcome = copy_all(&values, &starts, &stops, &limits, &out);
        if (state) PyEval_RestoreThread(state);
        if (require(outcome >= 0, BAD_RUNS)) answer = PyBool_FromLong(outcome);
    }
    release_all((Py_buffer *[]){&values, &starts, &stops, &limits, &out, NULL});
    return answer;
}

#define BLOCK 256

typedef struct {
    Py_buffer ids, bounds, first_rows, is_moved, moved_by, out;
} Moves;

/* Neither loop branches on what it loads, so that many cache misses are under way at once. */
static bool move_block(const Moves *m, size_t start, size_t count, uint64_t first_row) {
    const uint8_t *bits = m->is_moved.buf;
    uint64_t rows[BLOCK], num_rows = m->moved_by.shape[0];
    size_t positions[BLOCK], found = 0;
    Word *out = m->out.buf;
    for (size_t i = start; i < start + count; i++) {
        uint64_t id = index_at(m->ids.buf, false, i), row = first_row + id;
        if (row >= num_rows) return false;
        out[i] = id;
        rows[found] = row;
        positions[found] = i;
        found += bits[row >> 3] >> (row & 7) & 1;
    }
    for (size_t i = 0; i < found; i++)
        out[positions[i]] += index_at(m->moved_by.buf, false, rows[i]);
    return true;
}

static bool move_all(const Moves *m) {
    size_t at = 0, count = m->ids.shape[0];
    for (size_t run = 0; run < (size_t)m->first_rows.shape[0]; run++) {
        uint64_t stop = item(&m->bounds, run + 1), first_row = item(&m->first_rows, run);
        if (item(&m->bounds, run) != at || stop < at || stop > count) return false;
        for (size_t step; at < stop; at += step) {
            step = stop - at < BLOCK ? stop - at : BLOCK;
            if (!move_block(m, at, step, first_row)) return false;
        }
    }
    return at == count;
}

PyObject *find_places(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"ids", "bounds", "first_rows", "is_moved", "moved_by", "out", NULL};
    PyObject *ids, *bounds, *first_rows, *is_moved, *moved_by, *out, *answer = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOOOO:find_places", names, &ids, &bounds,
                                     &first_rows, &is_moved, &moved_by, &out))
        return NULL;
    Moves m = {0};
    if (get_array(ids, &m.ids, "ids", 1, "i") && get_array(bounds, &m.bounds, "bounds", 1, "ilq") &&
        get_array(first_rows, &m.first_rows, "first_rows", 1, "ilq") &&
        get_array(is_moved, &m.is_moved, "is_moved", 1, "B") &&
        get_array(moved_by, &m.moved_by, "moved_by", 1, "i") &&
        get_writable(out, &m.out, "out", 1, "i") &&
        require(m.bounds.shape[0] == m.first_rows.shape[0] + 1 &&
                    m.out.shape[0] == m.ids.shape[0] &&
                    m.is_moved.shape[0] >= (m.moved_by.shape[0] + 7) / 8,
                BAD_RUNS)) {
        PyThreadState *state = release_gil_for(m.ids.shape[0]);
        bool fits = move_all(&m);
        if (state) PyEval_RestoreThread(state);
        if (require(fits, BAD_RUNS)) answer = Py_NewRef(Py_None);
    }
    release_all(
        (Py_buffer *[]){&m.ids, &m.bounds, &m.first_rows, &m.is_moved, &m.moved_by, &m.out, NULL});
    return answer;
}
