/* Every kernel, for any CPU. */
#define KERNEL_TABLE ops_portable_kernels
#include "table.h"
