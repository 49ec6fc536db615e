/* The contract between the executor and the kernels. */
#pragma once
#include <stdint.h>

#include "api.h"

/* A kernel does one numbered task. Tasks write disjoint memory and do not depend on the thread
 * that runs them, so a result has the same bits whatever the scheduling. */
typedef void kernel_fn(const void *params, char *const *operands, int64_t task, char *scratch);

extern int ops_wide; /* whether the AVX2 kernels' products use AVX-512 */
extern kernel_fn *const ops_portable_kernels[KERNELS];
extern kernel_fn *const ops_avx2_kernels[KERNELS];
