/* A model that Quantir compiled. Link it with -lm -lpthread.
 *
 * A context serves one thread at a time. Different contexts, of this model or of others, are independent.
 * A function that fails returns a status, and fills in `error` unless that is NULL. */
#ifndef MODEL_QUANTIR_H
#define MODEL_QUANTIR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The headers of all models share these types. */
#ifndef QUANTIR_LIBRARY_TYPES
#define QUANTIR_LIBRARY_TYPES

typedef enum {
  QUANTIR_SUCCESS,
  QUANTIR_ERROR_USAGE,   /* an argument or option makes no sense */
  QUANTIR_ERROR_WEIGHTS, /* the weights are unreadable, cut short, damaged or another model's */
  QUANTIR_ERROR_CPU,     /* this CPU runs none of the library's levels */
  QUANTIR_ERROR_MEMORY,  /* the system has too little memory */
  QUANTIR_ERROR_INPUT,   /* an input has a size or a value that the model cannot take */
  QUANTIR_ERROR_OUTPUT   /* the memory for an output is too small, misaligned or shared */
} quantir_status;

typedef struct {
  char message[1024];
} quantir_error;

/* All zeros are the defaults. */
typedef struct {
  int threads; /* the most that one call uses; by default as many as the process may keep busy */
  void *arena; /* working memory, which the context uses until it is destroyed; by default it allocates */
  size_t arena_bytes;
} quantir_options;

enum { QUANTIR_MAX_RANK = 64, QUANTIR_VARIES = -1 };

/* A row-major array at the start of `bytes` bytes, aligned as its elements are. */
typedef struct {
  void *data;
  size_t bytes;
  int rank;
  int64_t dims[QUANTIR_MAX_RANK];
} quantir_tensor;

/* What a call does to an input. One that it writes to is state. */
typedef enum { QUANTIR_READS, QUANTIR_REPLACES, QUANTIR_APPENDS } quantir_access;

typedef struct {
  const char *name;  /* in UTF-8 */
  const char *dtype; /* as NumPy spells it: "float32" */
  const char *type;  /* with the shape, for people: "float32[batch, 64]" */
  size_t element_bytes;
  int rank;
  const int64_t *dims; /* each is a size, or QUANTIR_VARIES */
  int64_t bytes;       /* of the whole array, or QUANTIR_VARIES */
  quantir_access access;
} quantir_tensor_info;

typedef struct quantir_signature {
  const char *name; /* of the entry point */
  size_t input_count, output_count;
  const quantir_tensor_info *inputs, *outputs;
  const struct quantir_signature *next; /* the model's next entry point, or NULL */
} quantir_signature;

#endif

typedef struct MODEL_context MODEL_context;

/* Checks the weights file and maps it. It must not be written to while the context lives.
 * `options` may be NULL. On failure, `*context` is NULL. */
quantir_status MODEL_create(const char *weights_path, const quantir_options *options,
                            MODEL_context **context, quantir_error *error);

/* The same from the file's contents, which must outlive the context. They are used in place if they are
 * aligned to 64 bytes, and are copied if not. */
quantir_status MODEL_create_from_memory(const void *weights, size_t bytes, const quantir_options *options,
                                        MODEL_context **context, quantir_error *error);

/* `context` may be NULL. */
void MODEL_destroy(MODEL_context *context);

/* What an entry point takes and returns, or NULL if there is none of that name. NULL names the first. */
const quantir_signature *MODEL_describe(const char *entry_point);

/* Calls an entry point. NULL names the first.
 *
 * An input of a fixed shape may leave its `rank` 0, and then needs no `dims`. State is updated in place.
 * Appended rows go into the spare `bytes`, and raise `dims[0]`.
 *
 * Each output gets its `rank` and `dims`, even one that does not fit. It is written to its `data`. If that is
 * NULL, a call that succeeds sets it and `bytes` to memory from malloc, which the caller frees. */
quantir_status MODEL_run(MODEL_context *context, const char *entry_point, quantir_tensor *inputs,
                         size_t input_count, quantir_tensor *outputs, size_t output_count,
                         quantir_error *error);

/* Gives the state that the context keeps itself the contents that it had when the model was compiled. */
void MODEL_reset(MODEL_context *context);

/* Starts the model's random numbers afresh. Without a seed, they cannot be predicted. */
void MODEL_seed(MODEL_context *context, uint64_t seed);

/* The best of the library's CPU levels that runs here, or NULL if none does. */
const char *MODEL_target(void);

/* The size of the arena for this `threads` option, or 0 if the model takes none, because its sizes vary. */
size_t MODEL_arena_bytes(int threads);

#ifdef __cplusplus
}
#endif

#endif
