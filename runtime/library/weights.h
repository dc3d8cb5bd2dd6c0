/* Opening and checking a weights file, whose layout is given in docs/c-library.md. */
#ifndef QUANTIR_WEIGHTS_H
#define QUANTIR_WEIGHTS_H

#include "../memory.h"
#include "model.h"

enum { WEIGHTS_START = 4096 };

/* Each leaves the whole file in `file`, which the caller frees even on failure. */
quantir_status weights_from_file(block *file, const char *path, quantir_error *);
quantir_status weights_from_memory(block *file, const void *data, size_t bytes, quantir_error *);

#endif
