/* One inference: the services of abi.h, over the pool and a workspace. Nothing here touches Python. */
#ifndef QUANTIR_CALL_H
#define QUANTIR_CALL_H

#include "pool.h"

enum { MAX_RANK = 64 }; /* NumPy's */

typedef struct {
  int64_t rank;
  int64_t element_bytes;
} output_type;

/* What all calls of a model share. It does not change after loading. */
typedef struct {
  quantir_entry entry;
  const void *weights;
  int64_t slots;
  int64_t outputs;
  const output_type *output_types;
  guard_side guard;
} program;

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
  block scratch[MAX_THREADS];
} workspace;

/* Where a profiled call adds the nanoseconds that each step takes. */
typedef struct {
  int64_t *nanoseconds;
  int64_t steps;
} timings;

workspace *workspace_new(const program *);

void workspace_free(workspace *, const program *);

/* Returns a status. Whatever it is, the caller takes or frees the storage in the workspace's `results`. */
int32_t program_call(const program *, workspace *, void *const *inputs, const int64_t *dims, int threads,
                     timings);

#endif
