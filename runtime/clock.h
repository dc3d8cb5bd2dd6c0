#ifndef QUANTIR_CLOCK_H
#define QUANTIR_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Right to a few milliseconds, and cheap enough to read before every kernel. */
static inline int64_t coarse_nanoseconds(void) {
#ifdef CLOCK_MONOTONIC_COARSE
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
#else
  return nanoseconds();
#endif
}

#endif
