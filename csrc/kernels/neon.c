/* Every kernel again, on the vectors that all 64-bit Arm CPUs have. */
#ifdef __aarch64__
#include <arm_neon.h>

#define NEON
#define KERNEL_TABLE ops_neon_kernels
#include "table.h"
#endif
