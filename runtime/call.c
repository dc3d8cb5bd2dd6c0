#include "call.h"

#include <fenv.h>
#include <stdlib.h>
#include <string.h>

#include "clock.h"

typedef struct {
  quantir_call services; /* first, so that the generated code's pointer to it is also one to the call */
  const entry_point *entry_point;
  workspace *workspace;
  const tensor *inputs;
  int32_t refusal; /* why `output` gave no storage */
  int threads;
  timings timings;
  caller caller;
  int64_t next_poll;
  team team;
} call;

enum { POLL_NANOSECONDS = 100 * 1000 * 1000 };

static int32_t poll(quantir_call *services) {
  call *c = (call *)services;
  if (!c->caller.should_stop || coarse_nanoseconds() < c->next_poll) return QUANTIR_OK;
  if (c->caller.should_stop(c->caller.context)) return QUANTIR_INTERRUPTED;
  c->next_poll = coarse_nanoseconds() + POLL_NANOSECONDS;
  return QUANTIR_OK;
}

static int32_t launch(quantir_call *services, quantir_kernel kernel, const int64_t *arguments, int64_t tasks,
                      int64_t scratch_bytes, int64_t step) {
  call *c = (call *)services;
  if (tasks <= 0) return QUANTIR_OK;
  bool timed = step >= 0 && step < c->timings.steps;
  int64_t start = timed ? nanoseconds() : 0;

  /* Hiring waits for a launch that can use it, so a tiny model never touches the pool. */
  if (tasks > 1 && c->team.size == 0 && c->threads > 1) team_hire(&c->team, c->threads - 1);
  int threads = tasks <= c->team.size ? (int)tasks : c->team.size + 1;
  for (int rank = 0; rank < threads; rank++)
    if (!block_reserve(&c->workspace->scratch[rank], scratch_bytes, c->entry_point->guard))
      return QUANTIR_NO_MEMORY;
  int32_t status = team_run(&c->team, threads, kernel, arguments, tasks, c->workspace->scratch);

  if (timed) c->timings.nanoseconds[step] += nanoseconds() - start;
  return status ? status : poll(services);
}

static void *reserve(quantir_call *services, int64_t slot, int64_t bytes) {
  call *c = (call *)services;
  if (slot < 0 || slot >= c->entry_point->slots) return NULL;
  block *b = &c->workspace->slots[slot];
  return block_reserve(b, bytes, c->entry_point->guard) ? b->data : NULL;
}

static void *grow(quantir_call *services, int64_t slot, int64_t bytes) {
  call *c = (call *)services;
  if (slot < 0 || slot >= c->entry_point->slots) return NULL;
  block *b = &c->workspace->slots[slot];
  return block_grow(b, bytes, c->entry_point->guard) ? b->data : NULL;
}

static void *refuse(call *c, int32_t status) {
  c->refusal = status;
  return NULL;
}

/* Rows that are appended go straight behind those in use. A replacement waits in storage of its own until the
 * call has succeeded, since the code may still read the old value. */
static void *output(quantir_call *services, int64_t index, const int64_t *dims) {
  call *c = (call *)services;
  const interface *i = &c->entry_point->interface;
  if (index < 0 || index >= i->outputs) return NULL;
  output_type type = i->output_types[index];
  result *r = &c->workspace->results[index];
  r->bytes = array_bytes(type.rank, dims, type.element_bytes);
  if (r->bytes < 0) return NULL;
  for (int64_t axis = 0; axis < type.rank; axis++) r->dims[axis] = dims[axis];
  if (type.use != OUTPUT_RETURNED) {
    const tensor *state = &c->inputs[type.input];
    for (int64_t axis = type.use == OUTPUT_APPENDS; axis < type.rank; axis++)
      if (dims[axis] != state->dims[axis]) return refuse(c, QUANTIR_STATE_MISFIT);
    if (type.use == OUTPUT_APPENDS) {
      int64_t used = array_bytes(state->rank, state->dims, type.element_bytes);
      return r->bytes > state->capacity - used ? refuse(c, QUANTIR_STATE_FULL) : (char *)state->data + used;
    }
  } else if (c->caller.place) {
    void *place = c->caller.place(c->caller.context, index, r);
    return place ? place : refuse(c, QUANTIR_NOT_PLACED);
  }
  if (r->storage.data && r->storage.size >= (size_t)r->bytes) return r->storage.data;
  block_free(&r->storage);
  return block_allocate(&r->storage, r->bytes, c->entry_point->guard) ? r->storage.data : NULL;
}

static void update_state(const interface *i, const result *results, tensor *inputs) {
  for (int64_t index = 0; index < i->outputs; index++) {
    output_type type = i->output_types[index];
    const result *r = &results[index];
    if (type.use == OUTPUT_APPENDS) inputs[type.input].dims[0] += r->dims[0];
    if (type.use == OUTPUT_REPLACES && r->bytes)
      memcpy(inputs[type.input].data, r->storage.data, (size_t)r->bytes);
  }
}

workspace *workspace_new(const entry_point *e) {
  const interface *i = &e->interface;
  size_t words = (size_t)(i->symbols + i->inputs * MAX_RANK);
  size_t bytes = (size_t)e->slots * sizeof(block) + (size_t)i->outputs * sizeof(result);
  bytes += words * sizeof(int64_t) + (size_t)i->inputs * sizeof(void *);
  workspace *w = calloc(1, sizeof(workspace) + bytes);
  if (!w) return NULL;
  w->slots = (block *)(w + 1);
  w->results = (result *)(w->slots + e->slots);
  w->sizes = (int64_t *)(w->results + i->outputs);
  w->dims = w->sizes + i->symbols;
  w->addresses = (void **)(w->sizes + words);
  return w;
}

void workspace_free(workspace *w, const entry_point *e) {
  for (int64_t slot = 0; slot < e->slots; slot++) block_free(&w->slots[slot]);
  for (int64_t index = 0; index < e->interface.outputs; index++) block_free(&w->results[index].storage);
  for (int rank = 0; rank < MAX_THREADS; rank++) block_free(&w->scratch[rank]);
  free(w);
}

int32_t entry_point_call(const entry_point *e, workspace *w, tensor *inputs, int threads, timings timings,
                         caller caller) {
  if (broken_rule(&e->interface, inputs, w->sizes) >= 0) return QUANTIR_BAD_SIZE;
  if (misfit_buffer(&e->interface, inputs) >= 0) return QUANTIR_BAD_BUFFER;
  for (int64_t number = 0, count = 0; number < e->interface.inputs; number++) {
    w->addresses[number] = inputs[number].data;
    for (int64_t axis = 0; axis < inputs[number].rank; axis++) w->dims[count++] = inputs[number].dims[axis];
  }

  call c; /* not zeroed: most of its team goes unused */
  c.services = (quantir_call){launch, reserve, output, grow, poll};
  c.entry_point = e;
  c.workspace = w;
  c.inputs = inputs;
  c.refusal = QUANTIR_NO_MEMORY;
  c.threads = threads;
  c.timings = timings;
  c.caller = caller;
  c.next_poll = coarse_nanoseconds() + POLL_NANOSECONDS;
  c.team.size = 0;

  /* The caller may be flushing subnormals to zero, which would make a result depend on the thread. */
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  int32_t status = e->entry(&c.services, w->addresses, w->dims, e->weights);
  fesetenv(&callers);

  team_dismiss(&c.team);
  if (status == QUANTIR_OK) update_state(&e->interface, w->results, inputs);
  return status == QUANTIR_NO_MEMORY ? c.refusal : status;
}
