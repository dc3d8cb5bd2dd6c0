/* One inference: the services of abi.h, over the pool and a workspace. Nothing here touches Python. */
#ifndef QUANTIR_CALL_H
#define QUANTIR_CALL_H

#include "interface.h"
#include "pool.h"

/* The statuses that the runtime adds to those of abi.h. */
enum {
  QUANTIR_BAD_SIZE = -2,      /* the inputs break a rule of the interface; `broken_rule` tells which */
  QUANTIR_BAD_BUFFER = -3,    /* an input's memory is missing, misaligned or too short */
  QUANTIR_STATE_FULL = -4,    /* state has no capacity for the rows that the call appends */
  QUANTIR_STATE_MISFIT = -5,  /* an update has another shape than its state */
  QUANTIR_INTERRUPTED = -6,   /* the caller's `should_stop` stopped the call */
  QUANTIR_NOT_PLACED = -7,    /* the caller's `place` gave no storage */
};

/* What all calls of an entry point share. It does not change after loading. */
typedef struct {
  quantir_entry entry;
  const void *weights;
  int64_t slots;
  interface interface;
  guard_side guard;
} entry_point;

typedef struct {
  block storage;
  int64_t bytes;
  int64_t dims[MAX_RANK];
} result;

/* The memory of one call in flight. A model keeps its workspaces, so a warm call allocates only results. */
typedef struct workspace {
  struct workspace *next;
  block *slots;
  result *results;
  int64_t *sizes, *dims;
  void **addresses;
  block scratch[MAX_THREADS];
} workspace;

/* Where a profiled call adds the nanoseconds that each step takes. */
typedef struct {
  int64_t *nanoseconds;
  int64_t steps;
} timings;

/* What a call asks of its caller, on the calling thread. Either function may be NULL. */
typedef struct {
  /* A long call asks between kernels, about ten times a second. */
  bool (*should_stop)(void *context);
  /* Storage for a returned output of the result's sizes, or NULL. Without it, results get their own. */
  void *(*place)(void *context, int64_t output, const result *);
  void *context;
} caller;

workspace *workspace_new(const entry_point *);

void workspace_free(workspace *, const entry_point *);

/* Checks the inputs, runs the code, and returns a status. A call that succeeds updates the inputs that are
 * state, and the first size of those that it appends to. One that fails leaves their elements as they were,
 * unless the code writes them in place.
 * Either way, the caller may take the storage in the workspace's `results`. What it leaves is used again. */
int32_t entry_point_call(const entry_point *, workspace *, tensor *inputs, int threads, timings, caller);

#endif
