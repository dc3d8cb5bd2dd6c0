#ifndef QUANTIR_CONTEXT_H
#define QUANTIR_CONTEXT_H

#include <stdatomic.h>

#include "../call.h"
#include "description.h"

/* What a context holds for one entry point. All of it is allocated when the context is created. */
typedef struct {
  const entry_description *description;
  entry_point entry_point;
  workspace *workspace;
  tensor *inputs;  /* those of the buffers and the seed are filled in once */
  block *buffers;
  bool *allocated; /* whether the running call got each output from malloc */
  int64_t seed[2]; /* and the number of the call */
} entry_state;

struct MODEL_context {
  const level_description *level;
  block weights;
  int threads;
  bool is_seeded;
  atomic_bool is_running;
  entry_state entries[];
};

/* A tensor of the fixed shape in `info`. */
tensor fixed_tensor(const quantir_tensor_info *info, void *data, int64_t capacity);

#endif
