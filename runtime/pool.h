/* The worker threads, which all models in a process share.
 *
 * A call hires idle workers as a team and keeps them until it returns. Concurrent calls never wait for each
 * other: each gets the workers that are left, and its own thread always works too. */
#ifndef QUANTIR_POOL_H
#define QUANTIR_POOL_H

#include "abi.h"
#include "memory.h"

enum { MAX_THREADS = 256 };

typedef struct worker worker;

typedef struct {
  int size; /* of `workers`, which leaves out the calling thread */
  worker *workers[MAX_THREADS - 1];
} team;

/* Call once, before any other function here. Returns 0 or an errno value. */
int pool_initialize(void);

/* Hires at most `wanted` workers, starting threads if the pool has fewer than that. */
void team_hire(team *, int wanted);

void team_dismiss(team *);

/* Runs the tasks on this thread and the team's first `threads - 1` workers, and returns a status. Thread i
 * is given `scratch[i]`. Once a task fails, those that have not started are dropped. */
int32_t team_run(team *, int threads, quantir_kernel, const int64_t *arguments, int64_t tasks,
                 const block *scratch);

#endif
