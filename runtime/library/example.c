/* Runs the model once, on files that hold raw row-major arrays.
 *
 *   cc example.c libMODEL.a -lm -lpthread -o example
 *   ./example MODEL.weights IN.bin... OUT.bin...
 *
 * If one size of an input varies, it follows from the file's length. If several do, add the shape: IN.bin:2x8.
 * To see what becomes of the inputs that are state, name a further file for each. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "MODEL.h"

static int complain(const char *path, const char *problem) {
  fprintf(stderr, "%s: %s\n", path, problem);
  return 0;
}

/* Cuts a shape such as ":2x16" off the end of `argument`, if it has one. */
static void take_shape(char *argument, quantir_tensor *tensor) {
  char *colon = strrchr(argument, ':'), *end = colon;
  if (!colon || !colon[1] || colon[1 + strspn(colon + 1, "0123456789x")]) return;
  while (*end && tensor->rank < QUANTIR_MAX_RANK) tensor->dims[tensor->rank++] = strtoll(end + 1, &end, 10);
  *colon = '\0';
}

static int read_file(const char *path, quantir_tensor *tensor) {
  FILE *file = fopen(path, "rb");
  size_t room = 0;
  while (file && tensor->bytes == room) {
    void *larger = realloc(tensor->data, room = 2 * room + 4096);
    if (!larger) break;
    tensor->data = larger;
    tensor->bytes += fread((char *)larger + tensor->bytes, 1, room - tensor->bytes, file);
  }
  int is_read = file && feof(file);
  if (!is_read) perror(path);
  if (file) fclose(file);
  return is_read;
}

/* Of the elements, leaving out axes whose size is not known yet. */
static size_t count_bytes(const quantir_tensor_info *info, const quantir_tensor *tensor) {
  size_t bytes = info->element_bytes;
  for (int axis = 0; axis < tensor->rank; axis++)
    if (tensor->dims[axis] != QUANTIR_VARIES) bytes *= (size_t)tensor->dims[axis];
  return bytes;
}

static int read_input(char *path, const quantir_tensor_info *info, quantir_tensor *tensor) {
  take_shape(path, tensor);
  if (!read_file(path, tensor)) return 0;
  if (tensor->rank == 0) {
    int64_t *unknown = NULL;
    for (; tensor->rank < info->rank; tensor->rank++) {
      if ((tensor->dims[tensor->rank] = info->dims[tensor->rank]) != QUANTIR_VARIES) continue;
      if (unknown) return complain(path, "several sizes vary, so add the shape, as in IN.bin:2x8");
      unknown = &tensor->dims[tensor->rank];
    }
    size_t step = count_bytes(info, tensor);
    if (unknown) *unknown = step ? (int64_t)(tensor->bytes / step) : 0;
  }
  if (count_bytes(info, tensor) == tensor->bytes) return 1;
  fprintf(stderr, "%s: its %zu bytes do not make an array of %s\n", path, tensor->bytes, info->type);
  return 0;
}

static int write_output(const char *path, const quantir_tensor_info *info, const quantir_tensor *tensor) {
  size_t bytes = count_bytes(info, tensor);
  FILE *file = fopen(path, "wb");
  int is_written = file && fwrite(tensor->data, 1, bytes, file) == bytes;
  if ((file && fclose(file)) || !is_written) {
    perror(path);
    return 0;
  }
  printf("%s: %s[", path, info->dtype);
  for (int axis = 0; axis < tensor->rank; axis++)
    printf("%s%lld", axis ? ", " : "", (long long)tensor->dims[axis]);
  puts("]");
  return 1;
}

static int usage(const char *program, const quantir_signature *s) {
  fprintf(stderr, "usage: %s MODEL.weights IN.bin... OUT.bin...\n", program);
  for (size_t i = 0; i < s->input_count; i++)
    fprintf(stderr, "  IN   %s: %s\n", s->inputs[i].name, s->inputs[i].type);
  for (size_t i = 0; i < s->output_count; i++)
    fprintf(stderr, "  OUT  %s: %s\n", s->outputs[i].name, s->outputs[i].type);
  return 2;
}

int main(int argc, char **argv) {
  const quantir_signature *s = MODEL_describe(NULL);
  size_t count = s->input_count + s->output_count, states = 0, arguments = (size_t)argc;
  for (size_t i = 0; i < s->input_count; i++) states += s->inputs[i].access != QUANTIR_READS;
  if (arguments != 2 + count && arguments != 2 + count + states) return usage(argv[0], s);

  /* The outputs have no memory yet, so the call allocates it. */
  quantir_tensor *inputs = (quantir_tensor *)calloc(count + 1, sizeof *inputs);
  if (!inputs) return 1;
  quantir_tensor *outputs = inputs + s->input_count;
  char **path = argv + 2;
  MODEL_context *context;
  quantir_error error;

  int ok = !MODEL_create(argv[1], NULL, &context, &error) || complain(argv[0], error.message);
  for (size_t i = 0; ok && i < s->input_count; i++) ok = read_input(*path++, &s->inputs[i], &inputs[i]);
  if (ok && MODEL_run(context, NULL, inputs, s->input_count, outputs, s->output_count, &error))
    ok = complain(argv[0], error.message);
  for (size_t i = 0; ok && i < s->output_count; i++) ok = write_output(*path++, &s->outputs[i], &outputs[i]);
  for (size_t i = 0; ok && *path; i++)
    if (s->inputs[i].access != QUANTIR_READS) ok = write_output(*path++, &s->inputs[i], &inputs[i]);

  MODEL_destroy(context);
  for (size_t i = 0; i < count; i++) free(inputs[i].data);
  free(inputs);
  return !ok;
}
