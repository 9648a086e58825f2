/* The module's table of functions, and `ByteBuffer`. */
#include "module.h"

/* grpcio sends only `bytes`. This lets a message be written straight into one. */
typedef struct {
    PyObject_HEAD
    PyObject *bytes;
    Py_ssize_t capacity;
} ByteBuffer;

static PyObject *buffer_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "n:ByteBuffer", &size) || !require(size >= 0, "negative count"))
        return NULL;
    ByteBuffer *self = (ByteBuffer *)PyType_GenericAlloc(type, 0);
    if (self && !(self->bytes = PyBytes_FromStringAndSize(NULL, size))) Py_CLEAR(self);
    if (self) self->capacity = size;
    return (PyObject *)self;
}

static void buffer_free(ByteBuffer *self) {
    PyObject *type = (PyObject *)Py_TYPE((PyObject *)self);
    Py_XDECREF(self->bytes);
    PyObject_Free(self);
    Py_DECREF(type);
}

static int buffer_view(ByteBuffer *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, PyBytes_AsString(self->bytes),
                             PyBytes_Size(self->bytes), 0, flags);
}

static PyObject *buffer_bytes(ByteBuffer *self, PyObject *unused) { return Py_NewRef(self->bytes); }

/* Every user of a loan refers to the bytes, if only through a view of its ByteBuffer. So with one
 * reference nobody else can see them, and their length may change. */
static PyObject *buffer_lend(ByteBuffer *self, PyObject *size_arg) {
    size_t size;
    if (!get_size(size_arg, &size, "negative count")) return NULL;
    if (!self->capacity || size > (size_t)self->capacity || Py_REFCNT(self->bytes) > 1)
        Py_RETURN_NONE;
    ByteBuffer *loan = (ByteBuffer *)PyType_GenericAlloc(Py_TYPE((PyObject *)self), 0);
    if (!loan) return NULL;
    loan->bytes = Py_NewRef(self->bytes);
    Py_SET_SIZE((PyVarObject *)loan->bytes, size);
    PyBytes_AsString(loan->bytes)[size] = 0;
    return (PyObject *)loan;
}

static PyMethodDef buffer_methods[] = {{"__bytes__", (PyCFunction)buffer_bytes, METH_NOARGS},
                                       {"lend", (PyCFunction)buffer_lend, METH_O},
                                       {0}};
static PyType_Slot buffer_slots[] = {
    {Py_tp_new, buffer_new},         {Py_tp_dealloc, buffer_free},
    {Py_bf_getbuffer, buffer_view},  {Py_tp_methods, buffer_methods}, {0}};
static PyType_Spec buffer_spec = {
    "shardbag.native.ByteBuffer", sizeof(ByteBuffer), .flags = Py_TPFLAGS_DEFAULT,
    .slots = buffer_slots};

static int fill_module(PyObject *module) {
    PyObject *type = PyType_FromSpec(&buffer_spec);
    int failed = PyModule_AddObjectRef(module, "ByteBuffer", type);
    Py_XDECREF(type);
    return failed ? -1 : PyModule_AddStringConstant(module, "INSTRUCTIONS", choose_instructions());
}

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))name, METH_VARARGS | METH_KEYWORDS}
static PyMethodDef methods[] = {
    METHOD(pool),       METHOD(gather),    METHOD(place),     METHOD(are_finite),
    METHOD(check_bags), METHOD(take_bags), METHOD(join_bags), METHOD(scatter),
    METHOD(mix_keys),   METHOD(find_keys), METHOD(copy_runs), METHOD(find_places),
    {0}};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)fill_module}, {0}};
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_compiled", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&definition); }
