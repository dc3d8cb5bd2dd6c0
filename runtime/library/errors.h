#ifndef QUANTIR_ERRORS_H
#define QUANTIR_ERRORS_H

#include <stdarg.h>
#include <stdio.h>

#include "model.h"

/* Writes the message, if the caller wants one, and returns `status`. */
__attribute__((format(printf, 3, 4))) static inline quantir_status fail(quantir_error *error,
                                                                        quantir_status status,
                                                                        const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (error) vsnprintf(error->message, sizeof error->message, format, arguments);
  va_end(arguments);
  return status;
}

static inline quantir_status no_memory(quantir_error *error) {
  return fail(error, QUANTIR_ERROR_MEMORY, "There is not enough memory.");
}

#endif
