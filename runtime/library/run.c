/* One call: from the caller's tensors to the runtime's, and from the runtime's statuses to messages. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "context.h"
#include "errors.h"

typedef struct {
  entry_state *entry;
  const quantir_signature *signature;
  quantir_tensor *inputs, *outputs;
  quantir_error *error;
  quantir_status refusal; /* why `place` gave no storage */
} request;

const quantir_signature *MODEL_describe(const char *name) {
  const quantir_signature *signature = &model.entries->signature;
  while (name && signature && strcmp(signature->name, name)) signature = signature->next;
  return signature;
}

static quantir_status read_inputs(request *r) {
  for (size_t i = 0; i < r->signature->input_count; i++) {
    const quantir_tensor_info *info = &r->signature->inputs[i];
    const quantir_tensor *given = &r->inputs[i];
    tensor *t = &r->entry->inputs[i];
    bool has_shape = given->rank != 0 || info->bytes == QUANTIR_VARIES;
    if (has_shape && given->rank != info->rank)
      return fail(r->error, QUANTIR_ERROR_INPUT, "Input `%s` has rank %d, but the model takes %s.", info->name,
                  given->rank, info->type);
    *t = fixed_tensor(info, given->data, given->bytes < INT64_MAX ? (int64_t)given->bytes : INT64_MAX);
    for (int axis = 0; has_shape && axis < info->rank; axis++) t->dims[axis] = given->dims[axis];
  }
  return QUANTIR_SUCCESS;
}

static bool overlap(const quantir_tensor *a, const quantir_tensor *b) {
  if (a == b || !a->data || !b->data || !a->bytes || !b->bytes) return false;
  uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
  return first <= second ? second - first < a->bytes : first - second < b->bytes;
}

/* The name of another of the call's tensors that shares memory with `t`, or NULL. */
static const char *sharer(const request *r, const quantir_tensor *t) {
  for (size_t i = 0; i < r->signature->input_count; i++)
    if (overlap(t, &r->inputs[i])) return r->signature->inputs[i].name;
  for (size_t i = 0; i < r->signature->output_count; i++)
    if (overlap(t, &r->outputs[i])) return r->signature->outputs[i].name;
  return NULL;
}

static quantir_status check_written(const request *r) {
  const char *other;
  for (size_t i = 0; i < r->signature->output_count; i++) {
    const quantir_tensor_info *info = &r->signature->outputs[i];
    if ((other = sharer(r, &r->outputs[i])))
      return fail(r->error, QUANTIR_ERROR_OUTPUT, "Output `%s` shares memory with `%s`.", info->name, other);
    if (!is_aligned(r->outputs[i].data, (int64_t)info->element_bytes))
      return fail(r->error, QUANTIR_ERROR_OUTPUT, "Output `%s` is misaligned for %s.", info->name, info->dtype);
  }
  for (size_t i = 0; i < r->signature->input_count; i++)
    if (r->signature->inputs[i].access != QUANTIR_READS && (other = sharer(r, &r->inputs[i])))
      return fail(r->error, QUANTIR_ERROR_INPUT, "The state `%s` shares memory with `%s`.",
                  r->signature->inputs[i].name, other);
  return QUANTIR_SUCCESS;
}

static void release_output(request *r, size_t number) {
  if (!r->entry->allocated[number]) return;
  free(r->outputs[number].data);
  r->outputs[number].data = NULL;
  r->outputs[number].bytes = 0;
}

static void *place(void *context, int64_t index, const result *result) {
  request *r = context;
  size_t number = 0, bytes = (size_t)result->bytes;
  for (int64_t before = 0; before < index; before++)
    number += r->entry->entry_point.interface.output_types[before].use == OUTPUT_RETURNED;
  const quantir_tensor_info *info = &r->signature->outputs[number];
  quantir_tensor *output = &r->outputs[number];
  output->rank = info->rank;
  memcpy(output->dims, result->dims, (size_t)info->rank * sizeof *output->dims);
  if (r->entry->allocated[number]) {
    release_output(r, number);
    if ((output->data = malloc(bytes ? bytes : 1)))
      output->bytes = bytes;
    else
      r->refusal = no_memory(r->error);
  } else if (bytes > output->bytes) {
    r->refusal = fail(r->error, QUANTIR_ERROR_OUTPUT, "Output `%s` needs %zu bytes, and has %zu.", info->name,
                      bytes, output->bytes);
    return NULL;
  }
  return output->data;
}

static quantir_status explain_size(const request *r) {
  const entry_state *e = r->entry;
  const interface *i = &e->entry_point.interface;
  size_rule rule = i->size_rules[broken_rule(i, e->inputs, e->workspace->sizes)];
  const quantir_tensor_info *info = &r->signature->inputs[rule.input];
  return fail(r->error, QUANTIR_ERROR_INPUT,
              "The size of axis %" PRId64 " of `%s` is %" PRId64 ", but the model takes %s%s.", rule.axis,
              info->name, e->inputs[rule.input].dims[rule.axis], info->type, e->description->ranges);
}

static quantir_status explain_buffer(const request *r) {
  int64_t number = misfit_buffer(&r->entry->entry_point.interface, r->entry->inputs);
  const quantir_tensor_info *info = &r->signature->inputs[number];
  const tensor *t = &r->entry->inputs[number];
  int64_t bytes = array_bytes(t->rank, t->dims, (int64_t)info->element_bytes);
  if (bytes > t->capacity)
    return fail(r->error, QUANTIR_ERROR_INPUT,
                "Input `%s` has %" PRId64 " bytes, and its shape needs %" PRId64 ".", info->name, t->capacity, bytes);
  const char *fault = bytes < 0 ? "has sizes out of range" : t->data ? "is misaligned" : "has no data";
  return fail(r->error, QUANTIR_ERROR_INPUT, "Input `%s` %s.", info->name, fault);
}

static quantir_status explain(const request *r, const level_description *level, int32_t status) {
  switch (status) {
    case QUANTIR_OK: return QUANTIR_SUCCESS;
    case QUANTIR_NO_MEMORY: return no_memory(r->error);
    case QUANTIR_NOT_PLACED: return r->refusal;
    case QUANTIR_BAD_SIZE: return explain_size(r);
    case QUANTIR_BAD_BUFFER: return explain_buffer(r);
    case QUANTIR_STATE_FULL:
      return fail(r->error, QUANTIR_ERROR_INPUT, "The state has no spare bytes for the call's new rows.");
    case QUANTIR_STATE_MISFIT:
      return fail(r->error, QUANTIR_ERROR_INPUT, "For these inputs, the state and its update differ in shape.");
    default: return fail(r->error, QUANTIR_ERROR_INPUT, "%s", level->faults[status - 1]);
  }
}

static quantir_status run(MODEL_context *c, request *r) {
  entry_state *e = r->entry;
  quantir_status status = read_inputs(r);
  if (status || (status = check_written(r))) return status;
  if (e->description->takes_seed && !c->is_seeded && getentropy(e->seed, sizeof *e->seed))
    return fail(r->error, QUANTIR_ERROR_USAGE, "The system gives no random numbers (%m). Set a seed.");
  for (size_t i = 0; i < r->signature->output_count; i++) e->allocated[i] = !r->outputs[i].data;

  caller caller = {.place = place, .context = r};
  int32_t outcome =
      entry_point_call(&e->entry_point, e->workspace, e->inputs, c->threads, (timings){0}, caller);
  e->seed[1]++;
  status = explain(r, c->level, outcome);
  for (size_t i = 0; status && i < r->signature->output_count; i++) release_output(r, i);
  for (size_t i = 0; !status && i < r->signature->input_count; i++)
    if (r->signature->inputs[i].access == QUANTIR_APPENDS) r->inputs[i].dims[0] = e->inputs[i].dims[0];
  return status;
}

quantir_status MODEL_run(MODEL_context *c, const char *name, quantir_tensor *inputs, size_t input_count,
                         quantir_tensor *outputs, size_t output_count, quantir_error *error) {
  const quantir_signature *s = MODEL_describe(name);
  if (!s) return fail(error, QUANTIR_ERROR_USAGE, "The model has no entry point `%s`.", name);
  if (input_count != s->input_count || output_count != s->output_count)
    return fail(error, QUANTIR_ERROR_USAGE,
                "`%s` has %zu inputs and %zu outputs, but the call has %zu and %zu.", s->name,
                s->input_count, s->output_count, input_count, output_count);
  if (!c || (input_count && !inputs) || (output_count && !outputs))
    return fail(error, QUANTIR_ERROR_USAGE, "The context, the inputs or the outputs are NULL.");
  if (atomic_exchange(&c->is_running, true))
    return fail(error, QUANTIR_ERROR_USAGE, "The context is in another call. Give each thread its own.");
  request r = {&c->entries[(const entry_description *)s - model.entries], s, inputs, outputs, error, 0};
  quantir_status status = run(c, &r);
  atomic_store(&c->is_running, false);
  return status;
}
