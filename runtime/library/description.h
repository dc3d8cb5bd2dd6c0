/* The tables that describe one model, which quantir.c_library.description writes. */
#ifndef QUANTIR_DESCRIPTION_H
#define QUANTIR_DESCRIPTION_H

#include <stdbool.h>

#include "../abi.h"
#include "model.h"

/* State that a context keeps itself. Its contents lie at these offsets in the weights. */
typedef struct {
  quantir_tensor_info info;
  int64_t initial, saved;
} buffer_description;

/* The code takes the signature's inputs, then the buffers, and then the seed. */
typedef struct {
  quantir_signature signature;
  const int64_t *interface; /* for `interface_of` */
  const char *ranges;       /* of its symbols, for a message */
  size_t buffer_count;
  const buffer_description *buffers;
  bool takes_seed;
} entry_description;

typedef struct {
  quantir_entry entry;
  /* The bytes of a thread's scratch, of each slot, and of each output that replaces state. NULL if any vary. */
  const int64_t *memory;
} code_description;

typedef struct {
  const char *target;
  const char *const *features; /* up to a NULL */
  int64_t slots;
  const char *const *faults;
  const code_description *code; /* of each entry point */
} level_description;

typedef struct {
  size_t entry_count, level_count;
  const entry_description *entries;
  const level_description *levels; /* from the lowest to the best */
  uint64_t weight_bytes, checksum;
} model_description;

extern const model_description model;

#endif
