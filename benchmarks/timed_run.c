/* Linked into a program with -Wl,--wrap=model_run, this makes each call $REPEATS times. It prints the seconds
 * of each on standard error, and appends the first output to the file `outputs`. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

__typeof__(model_run) __real_model_run;

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}

quantir_status __wrap_model_run(model_context *context, const char *entry_point, quantir_tensor *inputs,
                                size_t input_count, quantir_tensor *outputs, size_t output_count,
                                quantir_error *error) {
  for (int left = atoi(getenv("REPEATS")); left > 0; left--) {
    double start = now();
    quantir_status status =
        __real_model_run(context, entry_point, inputs, input_count, outputs, output_count, error);
    if (status) return status;
    fprintf(stderr, "%.9f\n", now() - start);
  }
  FILE *file = fopen("outputs", "ab");
  if (!file || fwrite(outputs->data, 1, outputs->bytes, file) != outputs->bytes || fclose(file)) exit(1);
  return QUANTIR_SUCCESS;
}
