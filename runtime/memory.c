#include "memory.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "abi.h"

/* Faulting in fresh pages takes longer than an elementwise kernel takes to fill them, and malloc hands
 * large blocks back to the system. So blocks of 256 KiB to 64 MiB are mapped in powers of two, and some of
 * each size are kept when freed. At least two, because in `y = model(x)` the last result outlives the next
 * call, and up to 16 MiB of the smaller ones, for a model with several results. */
enum { SMALLEST_SPARE = 18, LARGEST_SPARE = 26, MOST_SPARES = 16, BYTES_IN_SPARES = 16 << 20 };
static _Atomic(void *) spares[LARGEST_SPARE + 1][MOST_SPARES];

/* A library keeps none: its caller owns the results, and expects all memory back from a destroyed context. */
#ifndef QUANTIR_KEEPS_SPARES
#define QUANTIR_KEEPS_SPARES 1
#endif

static int spares_of(int order) {
  if (!QUANTIR_KEEPS_SPARES) return 0;
  int count = BYTES_IN_SPARES >> order;
  return count < 2 ? 2 : count > MOST_SPARES ? MOST_SPARES : count;
}

enum { HUGE_PAGE = 2 << 20, POISON = 0xFF /* NaN as any float */ };

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static int ceil_log2(size_t size) { return 64 - __builtin_clzll(size - 1); }

static void *map(size_t length, int protection) {
  void *base = mmap(NULL, length, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return base == MAP_FAILED ? NULL : base;
}

static bool allocate_guarded(block *b, size_t size, guard_side side) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  size_t usable = round_up(size, page);
  char *base = map(usable + 2 * page, PROT_NONE);
  if (!base) return false;
  char *first = base + page;
  *b = (block){side == GUARD_AFTER ? first + usable - size : first, size, base, usable + 2 * page, false};
  if (mprotect(first, usable, PROT_READ | PROT_WRITE) != 0) {
    block_free(b);
    return false;
  }
  memset(first, POISON, usable);
  return true;
}

static bool allocate_large(block *b, size_t size) {
  int order = ceil_log2(size);
  bool recycled = order <= LARGEST_SPARE;
  size_t length = recycled ? (size_t)1 << order : size;
  void *base = NULL;
  for (int i = 0; recycled && !base && i < spares_of(order); i++)
    base = atomic_exchange(&spares[order][i], NULL);
  if (!base) {
    base = map(length, PROT_READ | PROT_WRITE);
    if (!base) return false;
#ifdef MADV_HUGEPAGE
    if (length >= HUGE_PAGE) madvise(base, length, MADV_HUGEPAGE);
#endif
  }
  *b = (block){base, length, base, length, recycled};
  return true;
}

static bool allocate_small(block *b, size_t size) {
  void *base = malloc(size + QUANTIR_ALIGNMENT);
  if (!base) return false;
  *b = (block){(void *)round_up((uintptr_t)base, QUANTIR_ALIGNMENT), size, base, 0, false};
  return true;
}

bool block_allocate(block *b, int64_t bytes, guard_side side) {
  if (bytes < 0) return false;
  size_t size = (size_t)bytes;
  if (side != GUARD_NONE) return allocate_guarded(b, size, side);
  return size > (size_t)1 << (SMALLEST_SPARE - 1) ? allocate_large(b, size) : allocate_small(b, size);
}

bool block_reserve(block *b, int64_t bytes, guard_side side) {
  if (bytes < 0) return false;
  size_t size = round_up((size_t)bytes, QUANTIR_ALIGNMENT);
  if (b->data && b->size >= size && side == GUARD_NONE) return true;
  block_free(b);
  return block_allocate(b, (int64_t)size, side);
}

bool block_grow(block *b, int64_t bytes, guard_side side) {
  if (bytes < 0) return false;
  if (b->data && b->size >= (size_t)bytes) return true;
  block larger = {0};
  if (!block_reserve(&larger, (size_t)bytes > 2 * b->size ? bytes : 2 * (int64_t)b->size, side)) return false;
  if (b->data) memcpy(larger.data, b->data, b->size);
  block_free(b);
  *b = larger;
  return true;
}

void block_free(block *b) {
  void *base = b->base;
  for (int i = 0; b->recycled && base && i < spares_of(ceil_log2(b->mapped)); i++)
    base = atomic_exchange(&spares[ceil_log2(b->mapped)][i], base);
  if (!b->mapped)
    free(base);
  else if (base)
    munmap(base, b->mapped);
  *b = (block){0};
}
