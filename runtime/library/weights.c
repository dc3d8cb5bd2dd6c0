#include "weights.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "description.h"
#include "errors.h"

typedef struct {
  char magic[8];
  uint64_t weight_bytes, checksum;
} header;

static const char MAGIC[] = "\x89QWEIGHT";

static uint64_t checksum(const uint64_t *words, uint64_t count) {
  const uint64_t odd = 0x9E3779B97F4A7C15;
  uint64_t sum = 0;
  for (uint64_t i = 0; i < count; i++) {
    uint64_t mixed = (words[i] ^ i * odd) * odd;
    sum += mixed ^ mixed >> 29;
  }
  return sum;
}

static quantir_status refuse(const char *source, const char *reason, quantir_error *error) {
  return fail(error, QUANTIR_ERROR_WEIGHTS,
              "Cannot load %s: %s. Use the .weights file that was exported with this library.", source, reason);
}

/* All that can be told without reading the weights themselves. */
static quantir_status check_header(const void *data, size_t bytes, const char *source, quantir_error *error) {
  header h;
  if (bytes < sizeof h) return refuse(source, "it is cut short", error);
  memcpy(&h, data, sizeof h);
  if (memcmp(h.magic, MAGIC, sizeof h.magic)) return refuse(source, "it is not a weights file", error);
  if (h.weight_bytes != model.weight_bytes || h.checksum != model.checksum)
    return refuse(source, "it holds the weights of another model", error);
  if (bytes < WEIGHTS_START + h.weight_bytes) return refuse(source, "it is cut short", error);
  if (bytes > WEIGHTS_START + h.weight_bytes) return refuse(source, "it is too long", error);
  return QUANTIR_SUCCESS;
}

static quantir_status check_contents(const block *file, const char *source, quantir_error *error) {
  const uint64_t *words = (const uint64_t *)file->data + WEIGHTS_START / 8;
  bool is_whole = checksum(words, model.weight_bytes / 8) == model.checksum;
  return is_whole ? QUANTIR_SUCCESS : refuse(source, "it is damaged", error);
}

static quantir_status map_file(block *file, int descriptor, const char *path, quantir_error *error) {
  struct stat status;
  if (fstat(descriptor, &status) || !S_ISREG(status.st_mode))
    return refuse(path, "it is not a regular file", error);
  size_t bytes = (size_t)status.st_size;
  void *data = bytes ? mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0) : NULL;
  if (data == MAP_FAILED) return fail(error, QUANTIR_ERROR_WEIGHTS, "Cannot map %s: %m.", path);
  *file = (block){.data = data, .size = bytes, .base = data, .mapped = bytes};
  return QUANTIR_SUCCESS;
}

quantir_status weights_from_file(block *file, const char *path, quantir_error *error) {
  if (!path) return fail(error, QUANTIR_ERROR_USAGE, "The path of the weights is NULL.");
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* A pipe would wait for a writer. */
  if (descriptor < 0) return fail(error, QUANTIR_ERROR_WEIGHTS, "Cannot open %s: %m.", path);
  quantir_status status = map_file(file, descriptor, path, error);
  close(descriptor);
  if (!status) status = check_header(file->data, file->size, path, error);
  return status ? status : check_contents(file, path, error);
}

quantir_status weights_from_memory(block *file, const void *data, size_t bytes, quantir_error *error) {
  if (!data) return fail(error, QUANTIR_ERROR_USAGE, "The address of the weights is NULL.");
  const char *source = "the given memory";
  quantir_status status = check_header(data, bytes, source, error);
  if (status) return status;
  if ((uintptr_t)data % QUANTIR_ALIGNMENT == 0)
    *file = (block){.data = (void *)data, .size = bytes};
  else if (block_allocate(file, (int64_t)bytes, GUARD_NONE))
    memcpy(file->data, data, bytes);
  else
    return no_memory(error);
  return check_contents(file, source, error);
}
