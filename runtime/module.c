/* quantir.runtime._native: the runtime as a Python module. Its interface is described in _native.pyi. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <dlfcn.h>
#include <sys/mman.h>

#include "call.h"
#include "cpu.h"

/* An instance of a heap type holds a reference to it. */
static void free_instance(PyObject *self) {
  PyObject *type = (PyObject *)Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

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
  free_instance(self);
}

static PyObject *Block_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  Py_ssize_t bytes;
  int guard;
  if (!PyArg_ParseTuple(args, "ni", &bytes, &guard)) return NULL;
  Block *self = (Block *)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  self->bytes = bytes;
  if (block_allocate(&self->storage, bytes, (guard_side)guard)) return (PyObject *)self;
  Py_DECREF(self);
  return PyErr_NoMemory();
}

static PyType_Spec Block_spec = {
    .name = "quantir.runtime._native.Block",
    .basicsize = sizeof(Block),
    .flags = Py_TPFLAGS_IMMUTABLETYPE,
    .slots = (PyType_Slot[]){
        {Py_tp_new, Block_new}, {Py_tp_dealloc, Block_dealloc}, {Py_bf_getbuffer, Block_getbuffer}, {0}},
};

static PyTypeObject *Block_type;

/* Between Python's values and tensors. */

static PyObject *tuple_of(const int64_t *values, int64_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (int64_t i = 0; tuple && i < count; i++) {
    PyObject *value = PyLong_FromLongLong(values[i]);
    if (value)
      PyTuple_SetItem(tuple, i, value);
    else
      Py_CLEAR(tuple);
  }
  return tuple;
}

static bool read_shape(PyObject *shape, tensor *t) {
  t->rank = PyTuple_Size(shape);
  for (int64_t axis = 0; axis < Py_MIN(t->rank, MAX_RANK); axis++)
    t->dims[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
  return !PyErr_Occurred();
}

/* The caller's list keeps the input alive, so the address outlives the view. */
static bool read_buffer(PyObject *input, tensor *t) {
  Py_buffer view;
  if (PyObject_GetBuffer(input, &view, PyBUF_ND) < 0) return false;
  t->data = view.buf;
  t->capacity = view.len;
  t->rank = view.ndim;
  for (int axis = 0; axis < Py_MIN(view.ndim, MAX_RANK); axis++) t->dims[axis] = view.shape[axis];
  PyBuffer_Release(&view);
  return true;
}

static bool read_tensor(PyObject *input, tensor *t) {
  if (!PyTuple_Check(input)) return read_buffer(input, t);
  PyObject *memory, *shape;
  if (!PyArg_ParseTuple(input, "OO!", &memory, &PyTuple_Type, &shape)) return false;
  if (!PyLong_Check(memory)) return read_buffer(memory, t) && read_shape(shape, t);
  t->data = PyLong_AsVoidPtr(memory);
  t->capacity = INT64_MAX;
  return read_shape(shape, t);
}

/* The caller frees the result with PyMem_Free. */
static tensor *read_tensors(PyObject *list, int64_t count) {
  if (PyList_Size(list) != count) {
    PyErr_Format(PyExc_ValueError, "expected %lld inputs, and got %zd", (long long)count, PyList_Size(list));
    return NULL;
  }
  tensor *tensors = PyMem_New(tensor, (size_t)count);
  if (!tensors) return (tensor *)PyErr_NoMemory();
  for (int64_t i = 0; i < count; i++)
    if (!read_tensor(PyList_GetItem(list, i), &tensors[i])) {
      PyMem_Free(tensors);
      return NULL;
    }
  return tensors;
}

/* Runner: a linked entry point, and the workspaces of its calls. */

typedef struct {
  PyObject_HEAD
  entry_point entry_point;
  Py_buffer weights;
  Py_buffer interface;
  workspace *idle; /* a stack, under the GIL */
} Runner;

static void Runner_dealloc(PyObject *object) {
  Runner *self = (Runner *)object;
  while (self->idle) {
    workspace *w = self->idle;
    self->idle = w->next;
    workspace_free(w, &self->entry_point);
  }
  PyBuffer_Release(&self->weights);
  PyBuffer_Release(&self->interface);
  free_instance(object);
}

static PyObject *Runner_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
  Runner *self = (Runner *)PyType_GenericAlloc(type, 0);
  if (!self) return NULL;
  unsigned long long entry;
  long long slots;
  int guard;
  if (PyArg_ParseTuple(args, "Ky*Ly*i", &entry, &self->weights, &slots, &self->interface, &guard)) {
    self->entry_point = (entry_point){
        .entry = (quantir_entry)(uintptr_t)entry,
        .weights = self->weights.buf,
        .slots = slots,
        .interface = interface_of(self->interface.buf),
        .guard = (guard_side)guard,
    };
    if (entry && slots >= 0 && slots <= INT32_MAX) return (PyObject *)self;
    PyErr_SetString(PyExc_ValueError, "the program's entry or slots are out of range");
  }
  Py_DECREF(self);
  return NULL;
}

/* (shape, Block), which takes over the result's storage. */
static PyObject *take_result(result *r, int64_t rank) {
  if (!r->storage.data) return PyErr_Format(PyExc_RuntimeError, "the program left an output unwritten");
  PyObject *shape = tuple_of(r->dims, rank);
  Block *b = shape ? PyObject_New(Block, Block_type) : NULL;
  if (!b) {
    Py_XDECREF(shape);
    return NULL;
  }
  b->storage = r->storage;
  b->bytes = r->bytes;
  r->storage = (block){0};
  return Py_BuildValue("NN", shape, b);
}

static PyObject *take_results(const interface *i, result *results, const tensor *inputs) {
  PyObject *list = PyList_New(i->outputs);
  for (int64_t index = 0; list && index < i->outputs; index++) {
    output_type type = i->output_types[index];
    PyObject *item = type.use == OUTPUT_RETURNED ? take_result(&results[index], type.rank)
                                                 : tuple_of(inputs[type.input].dims, type.rank);
    if (item)
      PyList_SetItem(list, index, item);
    else
      Py_CLEAR(list);
  }
  return list;
}

/* Python runs signal handlers only on its main thread, so calls on other threads never take the GIL back. */
static unsigned long main_thread;

static bool handler_raised(void *context) {
  PyThreadState **state = context;
  PyEval_RestoreThread(*state);
  bool raised = PyErr_CheckSignals() < 0;
  *state = PyEval_SaveThread();
  return raised;
}

static bool find_main_thread(void) {
  PyObject *threading = PyImport_ImportModule("threading");
  PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
  PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
  if (ident) main_thread = PyLong_AsUnsignedLong(ident);
  Py_XDECREF(ident);
  Py_XDECREF(thread);
  Py_XDECREF(threading);
  return !PyErr_Occurred();
}

static PyObject *call_without_gil(Runner *self, tensor *inputs, int threads, timings timings) {
  const entry_point *e = &self->entry_point;
  workspace *w = self->idle ? self->idle : workspace_new(e);
  if (!w) return PyErr_NoMemory();
  self->idle = w->next;

  PyThreadState *state = PyEval_SaveThread();
  caller signals = {PyThread_get_thread_ident() == main_thread ? handler_raised : NULL, NULL, &state};
  int32_t status = entry_point_call(e, w, inputs, threads, timings, signals);
  PyEval_RestoreThread(state);

  PyObject *outcome = NULL;
  if (status != QUANTIR_INTERRUPTED)
    outcome = status ? PyLong_FromLong(status) : take_results(&e->interface, w->results, inputs);
  for (int64_t i = 0; i < e->interface.outputs; i++) block_free(&w->results[i].storage);
  w->next = self->idle;
  self->idle = w;
  return outcome;
}

static PyObject *Runner_run(PyObject *object, PyObject *args) {
  Runner *self = (Runner *)object;
  PyObject *list;
  int threads;
  Py_buffer steps = {0};
  if (!PyArg_ParseTuple(args, "O!i|w*", &PyList_Type, &list, &threads, &steps)) return NULL;
  threads = Py_MAX(1, Py_MIN(threads, MAX_THREADS));
  timings timings = {steps.buf, steps.len / (Py_ssize_t)sizeof(int64_t)};
  tensor *inputs = read_tensors(list, self->entry_point.interface.inputs);
  PyObject *outcome = inputs ? call_without_gil(self, inputs, threads, timings) : NULL;
  PyMem_Free(inputs);
  PyBuffer_Release(&steps);
  return outcome;
}

static PyMethodDef Runner_methods[] = {{"run", Runner_run, METH_VARARGS, NULL}, {0}};

static PyType_Spec Runner_spec = {
    .name = "quantir.runtime._native.Runner",
    .basicsize = sizeof(Runner),
    .flags = Py_TPFLAGS_IMMUTABLETYPE,
    .slots = (PyType_Slot[]){
        {Py_tp_new, Runner_new}, {Py_tp_dealloc, Runner_dealloc}, {Py_tp_methods, Runner_methods}, {0}},
};

/* What the linker asks of the machine. */

static PyObject *has_feature(PyObject *Py_UNUSED(module), PyObject *name) {
  const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
  return text ? PyBool_FromLong(cpu_has(text)) : NULL;
}

static PyObject *find_symbol(PyObject *Py_UNUSED(module), PyObject *name) {
  const char *text = PyBytes_AsString(name);
  return text ? PyLong_FromVoidPtr(dlsym(RTLD_DEFAULT, text)) : NULL;
}

static PyObject *make_executable(PyObject *Py_UNUSED(module), PyObject *pages) {
  Py_buffer view;
  if (PyObject_GetBuffer(pages, &view, PyBUF_SIMPLE) < 0) return NULL;
  char *start = view.buf, *end = start + view.len;
  PyBuffer_Release(&view);
  if (mprotect(start, (size_t)(end - start), PROT_READ | PROT_EXEC) != 0)
    return PyErr_SetFromErrno(PyExc_OSError);
  __builtin___clear_cache(start, end);
  return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"has_feature", has_feature, METH_O, NULL},
    {"find_symbol", find_symbol, METH_O, NULL},
    {"make_executable", make_executable, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "quantir.runtime._native",
    .m_size = -1,
    .m_methods = functions,
};

/* The type lives as long as the process. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
  PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
  return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

#define ADD(name) (PyModule_AddIntConstant(module, #name, name) == 0)

PyMODINIT_FUNC PyInit__native(void) {
  if (pool_initialize() != 0) return PyErr_NoMemory();
  if (!find_main_thread()) return NULL;
  PyObject *module = PyModule_Create(&definition);
  if (!module) return NULL;
  if ((Block_type = add_type(module, &Block_spec)) && add_type(module, &Runner_spec) &&
      ADD(QUANTIR_ALIGNMENT) && ADD(QUANTIR_NO_MEMORY) && ADD(QUANTIR_BAD_SIZE) && ADD(QUANTIR_BAD_BUFFER) &&
      ADD(QUANTIR_STATE_FULL) && ADD(QUANTIR_STATE_MISFIT) && ADD(MAX_RANK) && ADD(MAX_THREADS) &&
      ADD(GUARD_NONE) && ADD(GUARD_AFTER) && ADD(GUARD_BEFORE))
    return module;
  Py_DECREF(module);
  return NULL;
}
