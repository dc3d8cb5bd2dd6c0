/* Small programs against the runtime's ABI, each chosen with -DPROBE=name, so that the runtime is tested
 * apart from the compiler. Each takes an int64 vector and returns one of the same length. */
#include <sched.h>
#include <time.h>

#include "abi.h"

typedef struct {
  const int64_t *x;
  int64_t *y;
} vectors;

static int32_t launch(quantir_call *call, quantir_kernel kernel, vectors v, int64_t tasks, int64_t step) {
  return call->launch(call, kernel, (const int64_t *)&v, tasks, 100, step);
}

static int32_t copy_task(const int64_t *arguments, int64_t task, void *scratch) {
  const vectors *v = (const vectors *)arguments;
  v->y[task] = v->x[task];
  return v->x[task] < 0;
}

static int32_t increment_task(const int64_t *arguments, int64_t task, void *scratch) {
  volatile int64_t *mine = scratch;
  *mine = ((const vectors *)arguments)->y[task];
  ((const vectors *)arguments)->y[task] = *mine + 1;
  return (uintptr_t)scratch % QUANTIR_ALIGNMENT != 0;
}

/* y = x + weights[0], in that many launches over a working buffer. A negative x is fault 0. */
static int32_t count(quantir_call *call, vectors v, int64_t size, const int64_t *weights) {
  int64_t *work = call->reserve(call, 0, 8 * size);
  if (!work || (uintptr_t)weights % QUANTIR_ALIGNMENT) return QUANTIR_NO_MEMORY;
  int32_t status = launch(call, copy_task, (vectors){v.x, work}, size, 0);
  for (int64_t i = 0; i < weights[0] && !status; i++)
    status = launch(call, increment_task, (vectors){0, work}, size, 1);
  return status ? status : launch(call, copy_task, (vectors){work, v.y}, size, 2);
}

static int32_t meet_task(const int64_t *arguments, int64_t task, void *scratch) {
  const vectors *v = (const vectors *)arguments;
  int64_t *arrived = (int64_t *)v->x;
  __atomic_add_fetch(arrived, 1, __ATOMIC_SEQ_CST);
  for (time_t start = time(0); __atomic_load_n(arrived, __ATOMIC_SEQ_CST) < v->x[1]; sched_yield())
    if (time(0) - start > 30) return 1;
  volatile float tiny = 1e-30f;
  v->y[task] = tiny * 1e-10f != 0;
  return 0;
}

/* Each task adds one to x[0] and waits for it to reach x[1], so they end only if they run at once.
 * y tells whether each task's thread keeps subnormals. */
static int32_t meet(quantir_call *call, vectors v, int64_t size, const int64_t *weights) {
  return launch(call, meet_task, v, size, 0);
}

/* Reads element x[1] of the input, the output, the weights or a working buffer, as x[0] says. */
static int32_t peek(quantir_call *call, vectors v, int64_t size, const int64_t *weights) {
  const int64_t *buffers[] = {v.x, v.y, weights, call->reserve(call, 0, 64)};
  v.y[0] = v.y[1] = buffers[v.x[0]][v.x[1]];
  return QUANTIR_OK;
}

/* Asks for x[0] bytes. */
static int32_t hoard(quantir_call *call, vectors v, int64_t size, const int64_t *weights) {
  v.y[0] = v.x[0];
  return call->reserve(call, 0, v.x[0]) ? QUANTIR_OK : QUANTIR_NO_MEMORY;
}

int32_t quantir_main(quantir_call *call, void *const *inputs, const int64_t *dims, const void *weights) {
  vectors v = {inputs[0], call->output(call, 0, dims)};
  return v.y ? PROBE(call, v, dims[0], weights) : QUANTIR_NO_MEMORY;
}
