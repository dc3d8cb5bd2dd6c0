#include "interface.h"

#define LARGEST_SIZE ((int64_t)1 << 48)
#define LIMIT ((int64_t)1 << 62)
#define UNDEFINED INT64_MIN /* what a division by zero gives */

interface interface_of(const int64_t *words) {
  interface i = {.inputs = words[0], .outputs = words[1], .rules = words[2], .symbols = words[3]};
  i.element_bytes = words + 4;
  i.output_types = (const output_type *)(i.element_bytes + i.inputs);
  i.size_rules = (const size_rule *)(i.output_types + i.outputs);
  i.terms = (const term *)(i.size_rules + i.rules);
  return i;
}

/* Saturating keeps a monotonic formula monotonic, which `solve` relies on. */
static int64_t saturate(__int128 value) {
  return value > LIMIT ? LIMIT : value < -LIMIT ? -LIMIT : (int64_t)value;
}

static int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

/* Moves `cursor` past the formula. */
static int64_t evaluate(const term **cursor, const int64_t *sizes) {
  term t = *(*cursor)++;
  if (t.kind == TERM_NUMBER) return t.value;
  if (t.kind == TERM_SYMBOL) return sizes[t.value];
  int64_t a = evaluate(cursor, sizes), b = evaluate(cursor, sizes);
  if (a == UNDEFINED || b == UNDEFINED) return UNDEFINED;
  switch (t.kind) {
    case TERM_ADD: return saturate((__int128)a + b);
    case TERM_SUB: return saturate((__int128)a - b);
    case TERM_MUL: return saturate((__int128)a * b);
    case TERM_DIV: return b ? floor_div(a, b) : UNDEFINED;
    case TERM_MOD: return b ? saturate(a - (__int128)floor_div(a, b) * b) : UNDEFINED;
    case TERM_MIN: return a < b ? a : b;
    default: return a > b ? a : b;
  }
}

static int64_t size_with(const term *formula, int64_t *sizes, int64_t symbol, int64_t value) {
  sizes[symbol] = value;
  return evaluate(&formula, sizes);
}

/* The value of `symbol` that comes nearest to giving `size`, for a monotonic formula. */
static int64_t solve(const term *formula, int64_t *sizes, int64_t symbol, int64_t size) {
  if (formula->kind == TERM_SYMBOL) return size;
  bool rises = size_with(formula, sizes, symbol, LARGEST_SIZE) >= size_with(formula, sizes, symbol, 1);
  int64_t low = 0, high = LARGEST_SIZE;
  while (low < high) {
    int64_t middle = (low + high) / 2, found = size_with(formula, sizes, symbol, middle);
    if (found == UNDEFINED || (rises ? found < size : found > size))
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

int64_t broken_rule(const interface *i, const tensor *inputs, int64_t *sizes) {
  for (int64_t number = 0; number < i->rules; number++) {
    size_rule rule = i->size_rules[number];
    const term *formula = i->terms + rule.first_term;
    int64_t size = rule.axis < 0 ? inputs[rule.input].rank : inputs[rule.input].dims[rule.axis];
    if (rule.symbol >= 0) {
      int64_t value = sizes[rule.symbol] = solve(formula, sizes, rule.symbol, size);
      if (value < rule.low || value > rule.high) return number;
    }
    if (evaluate(&formula, sizes) != size) return number;
  }
  return -1;
}

int64_t array_bytes(int64_t rank, const int64_t *dims, int64_t element_bytes) {
  int64_t bytes = element_bytes;
  for (int64_t axis = 0; axis < rank; axis++)
    if (dims[axis] < 0 || __builtin_mul_overflow(bytes, dims[axis], &bytes)) return -1;
  return bytes;
}

bool is_aligned(const void *data, int64_t element_bytes) {
  return (uintptr_t)data % (uintptr_t)(element_bytes < 8 ? element_bytes : 8) == 0;
}

int64_t misfit_buffer(const interface *i, const tensor *inputs) {
  for (int64_t number = 0; number < i->inputs; number++) {
    const tensor *t = &inputs[number];
    int64_t element = i->element_bytes[number], bytes = array_bytes(t->rank, t->dims, element);
    if (bytes < 0 || bytes > t->capacity) return number;
    if (bytes > 0 && (!t->data || !is_aligned(t->data, element))) return number;
  }
  return -1;
}
