#include "pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "clock.h"

/* Waking a thread takes tens of microseconds, which is as long as many kernels. So a waiting thread spins,
 * then keeps polling but offers its core to others, and only then sleeps. */
enum { SPIN_NANOSECONDS = 100000, POLL_NANOSECONDS = 1000000, SPINS_PER_CLOCK_READ = 64 };

enum { CACHE_LINE = 64, STACK_BYTES = 8 << 20 };

/* One thread's run of consecutive tasks. Its owner works from the front, so that from one kernel to the
 * next it sees the same rows, and the others steal from the back. Whoever lowers `left` has won a task. */
typedef struct {
  alignas(CACHE_LINE) _Atomic int64_t left;
  _Atomic int64_t back;
  int64_t front;
} share;

typedef struct {
  quantir_kernel kernel;
  const int64_t *arguments;
  const block *scratch;
  int threads;
  _Atomic int32_t status;
  share shares[MAX_THREADS];
} job;

/* The caller moves a worker from IDLE to OFFERED, and the worker moves on to WORKING and back to IDLE. A
 * caller that runs out of tasks first withdraws its offer, so it never waits for a thread to be scheduled. */
enum { IDLE, OFFERED, WORKING };

struct worker {
  alignas(CACHE_LINE) _Atomic int state;
  _Atomic bool asleep;
  int rank;
  job *job;
  alignas(CACHE_LINE) bool hired; /* under pool.lock */
  pthread_mutex_t lock;
  pthread_cond_t wake;
};

static struct {
  pthread_mutex_t lock;
  int size;
  worker workers[MAX_THREADS - 1];
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* A program under the thread sanitizer may link a library that was built without it. The sanitizer then sees
 * the kernels' calls of memcpy, but not the atomics that order them, so it is told of each hand-over. */
__attribute__((weak, visibility("default"))) void __tsan_acquire(void *), __tsan_release(void *);

static void hand_over(worker *w) {
  if (__tsan_release) __tsan_release(w);
}

static void take_over(worker *w) {
  if (__tsan_acquire) __tsan_acquire(w);
}

static bool win_task(job *j, share *s) {
  return atomic_load_explicit(&s->left, memory_order_relaxed) > 0 &&
         atomic_load_explicit(&j->status, memory_order_relaxed) == QUANTIR_OK &&
         atomic_fetch_sub_explicit(&s->left, 1, memory_order_relaxed) > 0;
}

static void work(job *j, int rank) {
  void *scratch = j->scratch[rank].data;
  for (int i = 0; i < j->threads; i++) {
    share *s = &j->shares[(rank + i) % j->threads];
    while (win_task(j, s)) {
      int64_t task = i == 0 ? s->front++ : atomic_fetch_sub_explicit(&s->back, 1, memory_order_relaxed) - 1;
      int32_t status = j->kernel(j->arguments, task, scratch);
      if (status != QUANTIR_OK) atomic_store_explicit(&j->status, status, memory_order_relaxed);
    }
  }
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

/* Whether the worker reaches `state` before `patience` nanoseconds have passed. */
static bool poll_for(worker *w, int state, int64_t patience) {
  int64_t start = 0;
  for (;;) {
    for (int i = 0; i < SPINS_PER_CLOCK_READ; i++) {
      if (atomic_load_explicit(&w->state, memory_order_acquire) == state) return true;
      relax();
    }
    int64_t now = nanoseconds();
    if (!start) start = now;
    if (now - start > patience) return false;
    if (now - start > SPIN_NANOSECONDS) sched_yield();
  }
}

/* This sets `asleep` and then reads `state`; `offer` sets `state` and then reads `asleep`. All four are
 * sequentially consistent, so at least one side sees the other and no wake-up is lost. */
static void sleep_unless_offered(worker *w) {
  pthread_mutex_lock(&w->lock);
  atomic_store(&w->asleep, true);
  if (atomic_load(&w->state) != OFFERED) pthread_cond_wait(&w->wake, &w->lock);
  atomic_store(&w->asleep, false);
  pthread_mutex_unlock(&w->lock);
}

static void offer(worker *w, job *j, int rank) {
  w->job = j;
  w->rank = rank;
  hand_over(w);
  atomic_store(&w->state, OFFERED);
  if (atomic_load(&w->asleep) && atomic_exchange(&w->asleep, false)) {
    pthread_mutex_lock(&w->lock);
    pthread_mutex_unlock(&w->lock);
    pthread_cond_signal(&w->wake);
  }
}

static void withdraw_or_await(worker *w) {
  int state = OFFERED;
  if (!atomic_compare_exchange_strong(&w->state, &state, IDLE)) poll_for(w, IDLE, INT64_MAX);
  take_over(w);
}

static void *worker_main(void *argument) {
  worker *w = argument;
#ifdef __linux__
  pthread_setname_np(pthread_self(), "quantir");
#endif
  fesetenv(FE_DFL_ENV);
  for (;;) {
    int state = OFFERED;
    if (!poll_for(w, OFFERED, POLL_NANOSECONDS)) {
      sleep_unless_offered(w);
    } else if (atomic_compare_exchange_strong(&w->state, &state, WORKING)) {
      take_over(w);
      work(w->job, w->rank);
      hand_over(w);
      atomic_store_explicit(&w->state, IDLE, memory_order_release);
    }
  }
  return NULL;
}

static bool start_worker(worker *w) {
  *w = (worker){.state = IDLE, .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  /* The thread inherits this mask, which leaves signals to the threads that can run Python's handlers. */
  sigset_t blocked, before;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV);
  sigdelset(&blocked, SIGBUS);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  pthread_t thread;
  int error = pthread_create(&thread, &attributes, worker_main, w);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return error == 0;
}

static void lock_pool(void) { pthread_mutex_lock(&pool.lock); }

static void unlock_pool(void) { pthread_mutex_unlock(&pool.lock); }

/* No worker survives a fork. The child starts its own when it first needs them. */
static void empty_pool(void) {
  pool.size = 0;
  unlock_pool();
}

int pool_initialize(void) { return pthread_atfork(lock_pool, unlock_pool, empty_pool); }

void team_hire(team *t, int wanted) {
  lock_pool();
  while (pool.size < wanted && start_worker(&pool.workers[pool.size])) pool.size++;
  for (worker *w = pool.workers; w < pool.workers + pool.size && t->size < wanted; w++) {
    if (w->hired) continue;
    w->hired = true;
    t->workers[t->size++] = w;
  }
  unlock_pool();
}

void team_dismiss(team *t) {
  if (t->size == 0) return;
  lock_pool();
  while (t->size > 0) t->workers[--t->size]->hired = false;
  unlock_pool();
}

int32_t team_run(team *t, int threads, quantir_kernel kernel, const int64_t *arguments, int64_t tasks,
                 const block *scratch) {
  if (threads == 1) {
    int32_t status = QUANTIR_OK;
    for (int64_t task = 0; task < tasks && status == QUANTIR_OK; task++)
      status = kernel(arguments, task, scratch->data);
    return status;
  }

  job j; /* not zeroed: most of its shares go unused */
  j.kernel = kernel;
  j.arguments = arguments;
  j.scratch = scratch;
  j.threads = threads;
  atomic_init(&j.status, QUANTIR_OK);
  int64_t front = 0;
  for (int rank = 0; rank < threads; rank++) {
    int64_t count = tasks / threads + (rank < tasks % threads);
    j.shares[rank].front = front;
    front += count;
    atomic_init(&j.shares[rank].back, front);
    atomic_init(&j.shares[rank].left, count);
  }

  for (int rank = 1; rank < threads; rank++) offer(t->workers[rank - 1], &j, rank);
  work(&j, 0);
  for (int rank = 1; rank < threads; rank++) withdraw_or_await(t->workers[rank - 1]);
  return atomic_load_explicit(&j.status, memory_order_relaxed);
}
