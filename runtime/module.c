/* quantir.runtime._native: the runtime as a Python module. Its interface is described in _native.pyi. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "call.h"

/* Block: memory that NumPy can wrap, and that is freed with the last array over it. */

typedef struct {
  PyObject_HEAD
  block storage;
  Py_ssize_t bytes;
} Block;

static int Block_getbuffer(PyObject *self, Py_buffer *view, int flags) {
  Block *b = (Block *)self;
  return PyBuffer_FillInfo(view, self, b->storage.data, b->bytes, 0, flags);
}

static void Block_dealloc(PyObject *self) {
  block_free(&((Block *)self)->storage);
  Py_TYPE(self)->tp_free(self);
}

static PyObject *Block_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  Py_ssize_t bytes;
  int guard;
  if (!PyArg_ParseTuple(args, "ni", &bytes, &guard)) return NULL;
  Block *self = (Block *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  self->bytes = bytes;
  if (block_allocate(&self->storage, bytes, (guard_side)guard)) return (PyObject *)self;
  Py_DECREF(self);
  return PyErr_NoMemory();
}

static PyTypeObject BlockType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "quantir.runtime._native.Block",
    .tp_basicsize = sizeof(Block),
    .tp_new = Block_new,
    .tp_dealloc = Block_dealloc,
    .tp_as_buffer = &(PyBufferProcs){.bf_getbuffer = Block_getbuffer},
};

/* Runner: a linked program, and the workspaces of its calls. */

typedef struct {
  PyObject_HEAD
  program program;
  Py_buffer weights;
  Py_buffer output_types;
  workspace *idle; /* a stack, under the GIL */
} Runner;

static void Runner_dealloc(PyObject *object) {
  Runner *self = (Runner *)object;
  while (self->idle) {
    workspace *w = self->idle;
    self->idle = w->next;
    workspace_free(w, &self->program);
  }
  PyBuffer_Release(&self->weights);
  PyBuffer_Release(&self->output_types);
  Py_TYPE(self)->tp_free(self);
}

static bool is_valid(const program *p) {
  for (int64_t i = 0; i < p->outputs; i++)
    if (p->output_types[i].rank < 0 || p->output_types[i].rank > MAX_RANK) return false;
  return p->entry && p->slots >= 0 && p->slots <= INT32_MAX;
}

static PyObject *Runner_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  Runner *self = (Runner *)type->tp_alloc(type, 0);
  if (!self) return NULL;
  unsigned long long entry;
  long long slots;
  int guard;
  if (PyArg_ParseTuple(args, "Ky*Ly*i", &entry, &self->weights, &slots, &self->output_types, &guard)) {
    self->program = (program){
        .entry = (quantir_entry)(uintptr_t)entry,
        .weights = self->weights.buf,
        .slots = slots,
        .outputs = self->output_types.len / (Py_ssize_t)sizeof(output_type),
        .output_types = self->output_types.buf,
        .guard = (guard_side)guard,
    };
    if (is_valid(&self->program)) return (PyObject *)self;
    PyErr_SetString(PyExc_ValueError, "the program's entry, slots or output ranks are out of range");
  }
  Py_DECREF(self);
  return NULL;
}

/* The caller's list keeps the input alive, so the address outlives the view. */
static bool address_of(PyObject *input, void **address) {
  if (PyLong_CheckExact(input)) {
    *address = PyLong_AsVoidPtr(input);
    return !PyErr_Occurred();
  }
  Py_buffer view;
  if (PyObject_GetBuffer(input, &view, PyBUF_SIMPLE) < 0) return false;
  *address = view.buf;
  PyBuffer_Release(&view);
  return true;
}

/* (shape, Block), which takes over the result's storage. */
static PyObject *take_result(result *r, int64_t rank) {
  if (!r->storage.data) return PyErr_Format(PyExc_RuntimeError, "the program left an output unwritten");
  PyObject *shape = PyTuple_New(rank);
  for (int64_t axis = 0; shape && axis < rank; axis++) {
    PyObject *size = PyLong_FromLongLong(r->dims[axis]);
    if (size)
      PyTuple_SET_ITEM(shape, axis, size);
    else
      Py_CLEAR(shape);
  }
  Block *b = shape ? PyObject_New(Block, &BlockType) : NULL;
  if (!b) {
    Py_XDECREF(shape);
    return NULL;
  }
  b->storage = r->storage;
  b->bytes = r->bytes;
  r->storage = (block){0};
  return Py_BuildValue("NN", shape, b);
}

static PyObject *take_results(const program *p, workspace *w) {
  PyObject *list = PyList_New(p->outputs);
  for (int64_t i = 0; list && i < p->outputs; i++) {
    PyObject *pair = take_result(&w->results[i], p->output_types[i].rank);
    if (pair)
      PyList_SET_ITEM(list, i, pair);
    else
      Py_CLEAR(list);
  }
  return list;
}

static PyObject *call_without_gil(Runner *self, void *const *inputs, const int64_t *dims, int threads,
                                  timings timings) {
  const program *p = &self->program;
  workspace *w = self->idle ? self->idle : workspace_new(p);
  if (!w) return PyErr_NoMemory();
  self->idle = w->next;

  int32_t status;
  Py_BEGIN_ALLOW_THREADS
  status = program_call(p, w, inputs, dims, threads, timings);
  Py_END_ALLOW_THREADS

  PyObject *outcome = status == QUANTIR_OK ? take_results(p, w) : PyLong_FromLong(status);
  for (int64_t i = 0; i < p->outputs; i++) block_free(&w->results[i].storage);
  w->next = self->idle;
  self->idle = w;
  return outcome;
}

static PyObject *Runner_run(PyObject *self, PyObject *args) {
  PyObject *inputs, *dims;
  int threads;
  Py_buffer steps = {0};
  if (!PyArg_ParseTuple(args, "O!Si|w*", &PyList_Type, &inputs, &dims, &threads, &steps)) return NULL;
  threads = Py_MAX(1, Py_MIN(threads, MAX_THREADS));

  Py_ssize_t count = PyList_GET_SIZE(inputs), found = 0;
  void **addresses = PyMem_New(void *, count);
  PyObject *outcome = NULL;
  while (addresses && found < count && address_of(PyList_GET_ITEM(inputs, found), &addresses[found])) found++;
  if (!addresses)
    PyErr_NoMemory();
  else if (found == count)
    outcome = call_without_gil((Runner *)self, addresses, (const int64_t *)PyBytes_AS_STRING(dims), threads,
                               (timings){steps.buf, steps.len / (Py_ssize_t)sizeof(int64_t)});
  PyMem_Free(addresses);
  PyBuffer_Release(&steps);
  return outcome;
}

static PyTypeObject RunnerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "quantir.runtime._native.Runner",
    .tp_basicsize = sizeof(Runner),
    .tp_new = Runner_new,
    .tp_dealloc = Runner_dealloc,
    .tp_methods = (PyMethodDef[]){{"run", Runner_run, METH_VARARGS, NULL}, {0}},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "quantir.runtime._native", .m_size = -1};

PyMODINIT_FUNC PyInit__native(void) {
  if (pool_initialize() != 0) return PyErr_NoMemory();
  PyObject *module = PyModule_Create(&definition);
  if (module && (PyModule_AddType(module, &BlockType) < 0 || PyModule_AddType(module, &RunnerType) < 0 ||
                 PyModule_AddIntMacro(module, QUANTIR_ALIGNMENT) < 0 ||
                 PyModule_AddIntMacro(module, QUANTIR_NO_MEMORY) < 0 ||
                 PyModule_AddIntMacro(module, MAX_THREADS) < 0 || PyModule_AddIntMacro(module, GUARD_NONE) < 0 ||
                 PyModule_AddIntMacro(module, GUARD_AFTER) < 0 || PyModule_AddIntMacro(module, GUARD_BEFORE) < 0))
    Py_CLEAR(module);
  return module;
}
