/* Continues a text with a decoder-only language model, always taking the likeliest token.
 *
 *   quantir export model.quantir -o build
 *   cc -O2 -Ibuild examples/generate.c build/libmodel.a -lm -lpthread -o generate
 *   ./generate build/model.weights COUNT TOKEN...
 *
 * It prints COUNT token ids. docs/c-library.md describes the entry points. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { TOKENS, ROWS, POSITIONS, FIRST_STATE, LONGEST_PREFILL = 256 };

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count, size);
  if (memory) return memory;
  perror("generate");
  exit(1);
}

/* The state of one text, with room for `capacity` tokens. Its first axis counts texts. */
static quantir_tensor new_state(const quantir_tensor_info *info, int64_t capacity) {
  quantir_tensor state = {.bytes = info->element_bytes, .rank = info->rank};
  for (int axis = 0; axis < info->rank; axis++) {
    state.dims[axis] = info->dims[axis] != QUANTIR_VARIES ? info->dims[axis] : axis ? capacity : 1;
    state.bytes *= (size_t)state.dims[axis];
  }
  state.data = allocate(state.bytes, 1);
  return state;
}

static int64_t likeliest(const quantir_tensor *logits) {
  const float *scores = logits->data;
  int64_t best = 0;
  for (int64_t token = 1; token < logits->dims[1]; token++)
    if (scores[token] > scores[best]) best = token;
  return best;
}

int main(int argc, char **argv) {
  const quantir_signature *decode = model_describe("decode"), *prefill = model_describe("prefill");
  if (argc < 4 || atoi(argv[2]) < 1 || !decode || model_describe("encode")) {
    fprintf(stderr, "usage: %s WEIGHTS COUNT TOKEN..., with a decoder-only language model\n", argv[0]);
    return 2;
  }
  int64_t length = argc - 3, capacity = length + atoi(argv[2]);
  int64_t *text = allocate((size_t)capacity, sizeof *text);
  int64_t *positions = allocate((size_t)capacity, sizeof *positions);
  for (int64_t i = 0; i < length; i++) text[i] = atoll(argv[3 + i]);
  for (int64_t i = 0; i < capacity; i++) positions[i] = i;
  quantir_tensor *inputs = allocate(decode->input_count, sizeof *inputs), logits = {0};
  for (size_t i = FIRST_STATE; i < decode->input_count; i++) inputs[i] = new_state(&decode->inputs[i], capacity);

  model_context *context;
  quantir_error error;
  quantir_status status = model_create(argv[1], NULL, &context, &error);
  int64_t longest = prefill && prefill->inputs[TOKENS].dims[1] == QUANTIR_VARIES ? LONGEST_PREFILL : 1;
  for (int64_t read = 0; !status && length < capacity;) {
    int64_t count = length - read < longest ? length - read : longest;
    int64_t rows[] = {0, read, length}; /* which text, where these tokens start in it, and its length */
    inputs[TOKENS] = (quantir_tensor){text + read, (size_t)count * sizeof *text, 2, {1, count}};
    inputs[ROWS] = (quantir_tensor){rows, sizeof rows, 2, {3, 1}};
    read += count;
    inputs[POSITIONS] = (quantir_tensor){positions, (size_t)read * sizeof *positions, 1, {read}};
    /* The first call allocates the logits, and the later ones write there. */
    status = model_run(context, count > 1 ? "prefill" : "decode", inputs, decode->input_count, &logits, 1, &error);
    if (!status && read == length) printf("%lld\n", (long long)(text[length++] = likeliest(&logits)));
  }
  if (status) fprintf(stderr, "%s: %s\n", argv[0], error.message);

  model_destroy(context);
  for (size_t i = FIRST_STATE; i < decode->input_count; i++) free(inputs[i].data);
  free(inputs);
  free(logits.data);
  free(positions);
  free(text);
  return status != QUANTIR_SUCCESS;
}
