/* Runs the libraries `one` and `two` from several threads: two_models ONE.weights TWO.weights IN OUT1 OUT2.
 * Link with --wrap for each allocator below. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "one.h"
#include "two.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { THREADS = 3, CALLS = 5, SCORES = 10 };

static _Thread_local int allocations;

#define COUNT(type, name, parameters, arguments) \
  type __real_##name parameters;                 \
  type __wrap_##name parameters { return allocations++, __real_##name arguments; }

COUNT(void *, malloc, (size_t n), (n))
COUNT(void *, calloc, (size_t n, size_t m), (n, m))
COUNT(void *, mmap, (void *a, size_t n, int p, int f, int d, long o), (a, n, p, f, d, o))
COUNT(int, pthread_create, (pthread_t *t, const pthread_attr_t *a, void *(*f)(void *), void *x), (t, a, f, x))

static char **paths;
static float input[3 * 48 * 48], expected[2][SCORES];

static void read_file(const char *path, void *data, size_t bytes) {
  FILE *file = fopen(path, "rb");
  CHECK(file && fread(data, 1, bytes, file) == bytes && !fclose(file));
}

static void *serve(void *unused) {
  size_t bytes = one_arena_bytes(2);
  char *memory = malloc(bytes + 1);
  quantir_options options = {2, memory + 1, bytes};
  one_context *one;
  two_context *two;
  CHECK(bytes && !one_create(paths[0], &options, &one, NULL) && !two_create(paths[1], NULL, &two, NULL));
  for (int call = 0; call < CALLS; call++) {
    float scores[SCORES];
    quantir_tensor x = {.data = input, .bytes = sizeof input}, y = {.data = scores, .bytes = sizeof scores};
    quantir_tensor z = {0};
    allocations = 0;
    CHECK(!one_run(one, NULL, &x, 1, &y, 1, NULL) && !memcmp(scores, expected[0], sizeof scores));
    CHECK(allocations == 0);
    CHECK(!two_run(two, "main", &x, 1, &z, 1, NULL) && !memcmp(z.data, expected[1], sizeof scores));
    CHECK(allocations > 0);
    free(z.data);
  }
  one_destroy(one);
  two_destroy(two);
  free(memory);
  return unused;
}

int main(int argc, char **argv) {
  CHECK(argc == 6);
  paths = argv + 1;
  read_file(argv[3], input, sizeof input);
  for (int i = 0; i < 2; i++) read_file(argv[4 + i], expected[i], sizeof expected[i]);
  one_context *wrong;
  CHECK(one_create(paths[1], NULL, &wrong, NULL) == QUANTIR_ERROR_WEIGHTS && !wrong);
  pthread_t threads[THREADS];
  for (int i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, serve, NULL));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  puts("done");
}
