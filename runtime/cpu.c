#include "cpu.h"

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };

/* The registers that the system must save, as bits of XCR0. */
enum { YMM = 0x06, ZMM = 0xE6, OSXSAVE_BIT = 27 };

typedef struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, state;
} feature;

static const feature features[] = {
    {"sse2", 1, 0, EDX, 26, 0},
    {"sse3", 1, 0, ECX, 0, 0},
    {"ssse3", 1, 0, ECX, 9, 0},
    {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"movbe", 1, 0, ECX, 22, 0},
    {"lzcnt", 0x80000001, 0, ECX, 5, 0},
    {"bmi", 7, 0, EBX, 3, 0},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"avx", 1, 0, ECX, 28, YMM},
    {"fma", 1, 0, ECX, 12, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},
    {"avx2", 7, 0, EBX, 5, YMM},
    {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vnni", 7, 0, ECX, 11, ZMM},
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]) &&
         words[word] >> bit & 1;
}

static unsigned saved_state(void) {
  unsigned low = 0, high;
  if (cpuid_bit(1, 0, ECX, OSXSAVE_BIT)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

static bool is_present(const feature *f) {
  return cpuid_bit(f->leaf, f->subleaf, f->word, f->bit) && (saved_state() & f->state) == f->state;
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

/* Linux sets a bit only if every core has the feature. */
typedef struct {
  const char *name;
  unsigned word, bit;
} feature;

static const feature features[] = {
    {"neon", AT_HWCAP, 1},
    {"dotprod", AT_HWCAP, 20},
    {"i8mm", AT_HWCAP2, 13},
};

static bool is_present(const feature *f) { return getauxval(f->word) >> f->bit & 1; }

#else
#error "Quantir runs on x86-64 and on 64-bit Arm."
#endif

bool cpu_has(const char *name) {
  for (size_t i = 0; i < sizeof features / sizeof *features; i++)
    if (strcmp(features[i].name, name) == 0) return is_present(&features[i]);
  return false;
}
