/* Blocks of memory for results, working buffers and scratch. Safe from any thread, and across fork. */
#ifndef QUANTIR_MEMORY_H
#define QUANTIR_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* For tests: which end of a block touches a page that faults when it is read or written. */
typedef enum { GUARD_NONE, GUARD_AFTER, GUARD_BEFORE } guard_side;

/* All zeros is an empty block. One with `data` and no `base` is lent, and freeing it only empties it. */
typedef struct {
  void *data;
  size_t size;
  void *base;    /* the allocation that holds `data` */
  size_t mapped; /* its length if it is a mapping; 0 if it is from malloc */
  bool recycled; /* whether it goes back among the spares */
} block;

/* Aligned to QUANTIR_ALIGNMENT, except that under GUARD_AFTER the block ends on a page boundary, and so is
 * aligned as its size is. Returns false if there is no memory. */
bool block_allocate(block *, int64_t bytes, guard_side);

/* Makes sure of `bytes` fully aligned bytes, without keeping the contents. */
bool block_reserve(block *, int64_t bytes, guard_side);

/* The same, keeping the contents. A block that is too small at least doubles. */
bool block_grow(block *, int64_t bytes, guard_side);

void block_free(block *);

#endif
