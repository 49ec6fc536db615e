/* The kernels are written once, on simd.h, and compiled once per instruction set. */
#include "attention.h"
#include "copy.h"
#include "cross.h"
#include "gemm.h"
#include "kernel.h"
#include "map.h"
#include "reduce.h"
#include "rows.h"
#include "windows.h"
#include "winograd.h"

kernel_fn *const KERNEL_TABLE[KERNELS] = {
    [K_COPY] = copy_task, [K_MAP] = map_task,   [K_REDUCE] = reduce_task, [K_SOFTMAX] = softmax_task,
    [K_NORM] = norm_task, [K_PACK] = pack_task, [K_GEMM] = gemm_task, [K_CROSS] = cross_task,
    [K_ATTENTION] = attention_task, [K_WINDOW] = window_task, [K_WINOGRAD] = winograd_task,
};
