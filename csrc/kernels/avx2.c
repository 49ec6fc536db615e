/* Every kernel again, for CPUs that report AVX2, FMA and F16C at run time. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define AVX2
#define KERNEL_TABLE ops_avx2_kernels
#include "table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
