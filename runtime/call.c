#include "call.h"

#include <fenv.h>
#include <stdlib.h>

#include "clock.h"

typedef struct {
  quantir_call services; /* first, so that the generated code's pointer to it is also one to the call */
  const program *program;
  workspace *workspace;
  int threads;
  timings timings;
  team team;
} call;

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
    if (!block_reserve(&c->workspace->scratch[rank], scratch_bytes, c->program->guard))
      return QUANTIR_NO_MEMORY;
  int32_t status = team_run(&c->team, threads, kernel, arguments, tasks, c->workspace->scratch);

  if (timed) c->timings.nanoseconds[step] += nanoseconds() - start;
  return status;
}

static void *reserve(quantir_call *services, int64_t slot, int64_t bytes) {
  call *c = (call *)services;
  if (slot < 0 || slot >= c->program->slots) return NULL;
  block *b = &c->workspace->slots[slot];
  return block_reserve(b, bytes, c->program->guard) ? b->data : NULL;
}

static void *output(quantir_call *services, int64_t index, const int64_t *dims) {
  call *c = (call *)services;
  if (index < 0 || index >= c->program->outputs) return NULL;
  output_type type = c->program->output_types[index];
  result *r = &c->workspace->results[index];
  r->bytes = type.element_bytes;
  for (int64_t axis = 0; axis < type.rank; axis++) {
    if (dims[axis] < 0 || __builtin_mul_overflow(r->bytes, dims[axis], &r->bytes)) return NULL;
    r->dims[axis] = dims[axis];
  }
  block_free(&r->storage);
  return block_allocate(&r->storage, r->bytes, c->program->guard) ? r->storage.data : NULL;
}

workspace *workspace_new(const program *p) {
  size_t slot_bytes = (size_t)p->slots * sizeof(block);
  workspace *w = calloc(1, sizeof(workspace) + slot_bytes + (size_t)p->outputs * sizeof(result));
  if (!w) return NULL;
  w->slots = (block *)(w + 1);
  w->results = (result *)(w->slots + p->slots);
  return w;
}

void workspace_free(workspace *w, const program *p) {
  for (int64_t slot = 0; slot < p->slots; slot++) block_free(&w->slots[slot]);
  for (int rank = 0; rank < MAX_THREADS; rank++) block_free(&w->scratch[rank]);
  free(w);
}

int32_t program_call(const program *p, workspace *w, void *const *inputs, const int64_t *dims, int threads,
                     timings timings) {
  call c; /* not zeroed: most of its team goes unused */
  c.services = (quantir_call){launch, reserve, output};
  c.program = p;
  c.workspace = w;
  c.threads = threads;
  c.timings = timings;
  c.team.size = 0;

  /* The caller may be flushing subnormals to zero, which would make a result depend on the thread. */
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  int32_t status = p->entry(&c.services, inputs, dims, p->weights);
  fesetenv(&callers);

  team_dismiss(&c.team);
  return status;
}
