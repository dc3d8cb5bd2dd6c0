/* What an entry point takes and returns, and the check of a call's tensors against that.
 *
 * Generated code trusts the sizes that it is given, so nothing may call it with tensors that fail here. */
#ifndef QUANTIR_INTERFACE_H
#define QUANTIR_INTERFACE_H

#include <stdbool.h>
#include <stdint.h>

enum { MAX_RANK = 64 }; /* NumPy's */

/* A row-major array at the start of `capacity` bytes. State that grows keeps its spare rows in the rest. */
typedef struct {
  void *data;
  int64_t capacity;
  int64_t rank;
  int64_t dims[MAX_RANK];
} tensor;

/* What becomes of an output: it is returned, or it updates an input in place, which makes that input state. */
enum { OUTPUT_RETURNED, OUTPUT_REPLACES, OUTPUT_APPENDS };

typedef struct {
  int64_t rank;
  int64_t element_bytes;
  int64_t use;
  int64_t input; /* the one that it updates */
} output_type;

/* A formula is a run of terms in prefix order. A number or a symbol has a `value`; the rest take two operands
 * and mean what they do in Python. */
enum { TERM_NUMBER, TERM_SYMBOL, TERM_ADD, TERM_SUB, TERM_MUL, TERM_DIV, TERM_MOD, TERM_MIN, TERM_MAX };

typedef struct {
  int64_t kind;
  int64_t value;
} term;

/* The size of an input along `axis`, or its rank if that is -1, equals the formula at `first_term`. Unless
 * `symbol` is -1, the rule first solves for that symbol, which must lie from `low` to `high`. */
typedef struct {
  int64_t input, axis, first_term, symbol, low, high;
} size_rule;

/* A view of one array of int64, which holds the four counts and then the four tables. */
typedef struct {
  int64_t inputs, outputs, rules, symbols;
  const int64_t *element_bytes; /* of each input */
  const output_type *output_types;
  const size_rule *size_rules;
  const term *terms;
} interface;

interface interface_of(const int64_t *words);

/* The number of the first rule that `inputs` break, or -1. `sizes` receives the value of each symbol. */
int64_t broken_rule(const interface *, const tensor *inputs, int64_t *sizes);

/* The length of an array, or -1 if a size is negative or the product overflows. */
int64_t array_bytes(int64_t rank, const int64_t *dims, int64_t element_bytes);

bool is_aligned(const void *data, int64_t element_bytes);

/* The number of the first input that lacks aligned memory for all its elements, or -1. */
int64_t misfit_buffer(const interface *, const tensor *inputs);

#endif
