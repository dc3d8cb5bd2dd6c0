/* The interface between generated code and the runtime.
 *
 * Saved models depend on it: any change here needs a new version of the file format. */
#ifndef QUANTIR_ABI_H
#define QUANTIR_ABI_H

#include <stdint.h>

enum { QUANTIR_ALIGNMENT = 64 };

/* A status is one of these, or one more than an index into the program's table of faults. */
enum { QUANTIR_OK = 0, QUANTIR_NO_MEMORY = -1 };

/* Does one of a launch's independent tasks, and returns a status. */
typedef int32_t (*quantir_kernel)(const int64_t *arguments, int64_t task, void *scratch);

typedef struct quantir_call quantir_call;
struct quantir_call {
  /* Runs tasks 0 to tasks - 1, each with its thread's aligned scratch, and returns a status.
   * `step` indexes the program's table of kernels. */
  int32_t (*launch)(quantir_call *, quantir_kernel, const int64_t *arguments, int64_t tasks,
                    int64_t scratch_bytes, int64_t step);
  /* Aligned working memory, valid until the slot is reserved again. Its contents are undefined.
   * NULL if there is no memory. */
  void *(*reserve)(quantir_call *, int64_t slot, int64_t bytes);
  /* Row-major storage for a result, aligned for its element type. It overlaps nothing that the code reads.
   * If it is NULL, the code returns QUANTIR_NO_MEMORY. Code that updates state in place asks for none. */
  void *(*output)(quantir_call *, int64_t index, const int64_t *dims);
  /* As `reserve`, but it keeps the slot's contents, and a slot that grows bit by bit is seldom copied. */
  void *(*grow)(quantir_call *, int64_t slot, int64_t bytes);
  /* Returns a status, which is not QUANTIR_OK if the call is to stop. A loop asks in every iteration. */
  int32_t (*poll)(quantir_call *);
};

/* A program exports its entry point NAME as `quantir_NAME`. `inputs` are row-major, and `dims` holds their
 * sizes one after another, which have been checked. `weights` is aligned. Returns a status. */
typedef int32_t (*quantir_entry)(quantir_call *, void *const *inputs, const int64_t *dims,
                                 const void *weights);

#endif
