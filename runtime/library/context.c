/* Creating and destroying contexts: the choice of a level, the threads, the arena and the buffers. */
#include "context.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "../cpu.h"
#include "errors.h"
#include "weights.h"

static const char *missing_feature(const level_description *level) {
  const char *const *feature = level->features;
  while (*feature && cpu_has(*feature)) feature++;
  return *feature;
}

static const level_description *best_level(void) {
  for (size_t i = model.level_count; i-- > 0;)
    if (!missing_feature(&model.levels[i])) return &model.levels[i];
  return NULL;
}

const char *MODEL_target(void) {
  const level_description *level = best_level();
  return level ? level->target : NULL;
}

/* The CPUs that the process may run on, limited by its container's quota. */
static int usable_cpus(void) {
  cpu_set_t set;
  long count = sched_getaffinity(0, sizeof set, &set) ? MAX_THREADS : CPU_COUNT(&set), quota, period;
  FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (limit && fscanf(limit, "%ld %ld", &quota, &period) == 2 && quota < count * period)
    count = (quota + period - 1) / period;
  if (limit) fclose(limit);
  return count < MAX_THREADS ? (int)count : MAX_THREADS;
}

/* 0 if the option is out of range. */
static int resolve_threads(int threads) {
  return threads == 0 ? usable_cpus() : threads < 0 || threads > MAX_THREADS ? 0 : threads;
}

/* Hands out consecutive pieces of an arena. Without `start`, it only measures. */
typedef struct {
  char *start;
  size_t used;
} arena;

static void lend(arena *a, block *b, int64_t bytes) {
  size_t size = ((size_t)bytes + QUANTIR_ALIGNMENT - 1) / QUANTIR_ALIGNMENT * QUANTIR_ALIGNMENT;
  if (b) *b = (block){.data = a->start + a->used, .size = size};
  a->used += size;
}

/* A context runs one call at a time, so every entry point gets the arena from its start. */
static size_t lay_out(const level_description *level, size_t entry, int threads, workspace *w, char *start) {
  const int64_t *bytes = level->code[entry].memory;
  arena a = {start, 0};
  for (int rank = 0; rank < threads; rank++) lend(&a, w ? &w->scratch[rank] : NULL, *bytes);
  for (int64_t slot = 0; slot < level->slots; slot++) lend(&a, w ? &w->slots[slot] : NULL, *++bytes);
  for (int64_t index = 0; index < interface_of(model.entries[entry].interface).outputs; index++)
    lend(&a, w ? &w->results[index].storage : NULL, *++bytes);
  return a.used;
}

size_t MODEL_arena_bytes(int threads) {
  const level_description *level = best_level();
  if (!level || !(threads = resolve_threads(threads))) return 0;
  size_t most = 0;
  for (size_t entry = 0; entry < model.entry_count; entry++) {
    if (!level->code[entry].memory) return 0;
    size_t bytes = lay_out(level, entry, threads, NULL, NULL);
    if (bytes > most) most = bytes;
  }
  return most + QUANTIR_ALIGNMENT; /* so that the arena itself needs no alignment */
}

static quantir_status check_options(const quantir_options *options, int threads, quantir_error *error) {
  if (!threads)
    return fail(error, QUANTIR_ERROR_USAGE, "`threads` is %d. It must be from 1 to %d, or 0.",
                options->threads, MAX_THREADS);
  if (!options->arena) return QUANTIR_SUCCESS;
  size_t needed = MODEL_arena_bytes(threads);
  if (!needed)
    return fail(error, QUANTIR_ERROR_USAGE,
                "The size of the model's working memory is not known, so it takes no arena. "
                "Leave that out, or compile the model again, for fixed shapes.");
  if (options->arena_bytes < needed)
    return fail(error, QUANTIR_ERROR_USAGE, "The arena has %zu bytes, and needs %zu for %d threads.",
                options->arena_bytes, needed, threads);
  return QUANTIR_SUCCESS;
}

tensor fixed_tensor(const quantir_tensor_info *info, void *data, int64_t capacity) {
  tensor t = {data, capacity, info->rank, {0}};
  for (int axis = 0; axis < info->rank; axis++) t.dims[axis] = info->dims[axis];
  return t;
}

static void fill_buffers(entry_state *e, bool as_saved) {
  for (size_t i = 0; i < e->description->buffer_count; i++) {
    const buffer_description *buffer = &e->description->buffers[i];
    const char *contents = (const char *)e->entry_point.weights + (as_saved ? buffer->saved : buffer->initial);
    memcpy(e->buffers[i].data, contents, (size_t)buffer->info.bytes);
  }
}

static bool prepare_entry(MODEL_context *c, size_t number, char *arena_start) {
  entry_state *e = &c->entries[number];
  const entry_description *d = e->description = &model.entries[number];
  e->entry_point = (entry_point){
      .entry = c->level->code[number].entry,
      .weights = (const char *)c->weights.data + WEIGHTS_START,
      .slots = c->level->slots,
      .interface = interface_of(d->interface),
  };
  e->workspace = workspace_new(&e->entry_point);
  e->inputs = calloc((size_t)e->entry_point.interface.inputs + 1, sizeof *e->inputs); /* never of size 0 */
  e->buffers = calloc(d->buffer_count + 1, sizeof *e->buffers);
  e->allocated = calloc(d->signature.output_count + 1, sizeof *e->allocated);
  if (!e->workspace || !e->inputs || !e->buffers || !e->allocated) return false;

  tensor *own = e->inputs + d->signature.input_count;
  for (size_t i = 0; i < d->buffer_count; i++) {
    const quantir_tensor_info *info = &d->buffers[i].info;
    if (!block_allocate(&e->buffers[i], info->bytes, GUARD_NONE)) return false;
    *own++ = fixed_tensor(info, e->buffers[i].data, info->bytes);
  }
  if (d->takes_seed) *own = (tensor){e->seed, sizeof e->seed, 1, {2}};
  fill_buffers(e, true);
  if (arena_start) lay_out(c->level, number, c->threads, e->workspace, arena_start);
  return true;
}

static int pool_error;

static void initialize_pool(void) { pool_error = pool_initialize(); }

/* Starting a thread allocates, so it is not left to the first call. */
static bool start_workers(int threads) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, initialize_pool);
  if (pool_error) return false;
  team t = {0};
  team_hire(&t, threads - 1);
  team_dismiss(&t);
  return true;
}

static quantir_status prepare(MODEL_context *c, const quantir_options *options, quantir_error *error) {
  if (!(c->level = best_level()))
    return fail(error, QUANTIR_ERROR_CPU,
                "The model needs at least the CPU level %s, and this CPU lacks %s. "
                "Compile it with a lower level among its targets.",
                model.levels->target, missing_feature(model.levels));
  c->threads = resolve_threads(options->threads);
  quantir_status status = check_options(options, c->threads, error);
  if (status) return status;
  char *start = options->arena;
  if (start) start += -(uintptr_t)start % QUANTIR_ALIGNMENT;
  for (size_t number = 0; number < model.entry_count; number++)
    if (!prepare_entry(c, number, start)) return no_memory(error);
  return start_workers(c->threads) ? QUANTIR_SUCCESS : no_memory(error);
}

/* Takes over `weights`, which were opened with this `status`. */
static quantir_status create(quantir_status status, block weights, const quantir_options *options,
                             MODEL_context **context, quantir_error *error) {
  MODEL_context *c = calloc(1, sizeof *c + model.entry_count * sizeof *c->entries);
  if (c)
    c->weights = weights;
  else
    block_free(&weights);
  if (!context) status = fail(error, QUANTIR_ERROR_USAGE, "The place for the context is NULL.");
  if (!status) status = c ? prepare(c, options ? options : &(quantir_options){0}, error) : no_memory(error);
  if (status) MODEL_destroy(c);
  if (context) *context = status ? NULL : c;
  return status;
}

quantir_status MODEL_create(const char *path, const quantir_options *options, MODEL_context **context,
                            quantir_error *error) {
  block weights = {0};
  quantir_status status = weights_from_file(&weights, path, error);
  return create(status, weights, options, context, error);
}

quantir_status MODEL_create_from_memory(const void *data, size_t bytes, const quantir_options *options,
                                        MODEL_context **context, quantir_error *error) {
  block weights = {0};
  quantir_status status = weights_from_memory(&weights, data, bytes, error);
  return create(status, weights, options, context, error);
}

void MODEL_destroy(MODEL_context *c) {
  if (!c) return;
  for (entry_state *e = c->entries; e < c->entries + model.entry_count; e++) {
    if (e->workspace) workspace_free(e->workspace, &e->entry_point);
    for (size_t i = 0; e->buffers && i < e->description->buffer_count; i++) block_free(&e->buffers[i]);
    free(e->inputs);
    free(e->buffers);
    free(e->allocated);
  }
  block_free(&c->weights);
  free(c);
}

void MODEL_reset(MODEL_context *c) {
  for (size_t i = 0; c && i < model.entry_count; i++) fill_buffers(&c->entries[i], false);
}

void MODEL_seed(MODEL_context *c, uint64_t seed) {
  if (!c) return;
  c->is_seeded = true;
  for (entry_state *e = c->entries; e < c->entries + model.entry_count; e++) {
    e->seed[0] = (int64_t)seed;
    e->seed[1] = 0;
  }
}
