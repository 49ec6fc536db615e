/* Every kernel, for any CPU. */
#define KERNEL_TABLE ops_portable_kernels
#include "table.h"

int ops_has_loop(int type, int opcode) { return loops[type][opcode] != NULL; }
int ops_has_fold(int type, int opcode) { return folds[type][opcode] != NULL; }
