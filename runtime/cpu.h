/* What this CPU can do. It uses only instructions that every CPU of the architecture has. */
#ifndef QUANTIR_CPU_H
#define QUANTIR_CPU_H

#include <stdbool.h>

/* Whether the CPU has a feature, in LLVM's spelling, and the system has enabled it. Only the features of
 * Quantir's targets are known. */
bool cpu_has(const char *feature);

#endif
