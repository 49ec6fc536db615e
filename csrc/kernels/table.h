/* The kernels are written once, on simd.h, and compiled once per instruction set. */
#include "attention.h"
#include "byte_windows.h"
#include "copy.h"
#include "cross.h"
#include "gemm.h"
#include "indexing.h"
#include "integers.h"
#include "kernel.h"
#include "lookout.h"
#include "map.h"
#include "matvec.h"
#include "narrow.h"
#include "pooling.h"
#include "recurrence.h"
#include "rows.h"
#include "scans.h"
#include "sizes.h"
#include "spans.h"
#include "spread.h"
#include "winograd.h"

const kernel *const KERNEL_TABLE[KERNELS] = {
    [K_SIZES] = &sizes_kernel,
    [K_COPY] = &copy_kernel,
    [K_MAP] = &map_kernel,
    [K_SOFTMAX] = &softmax_kernel,
    [K_NORM] = &norm_kernel,
    [K_CROSS] = &cross_kernel,
    [K_PACK] = &pack_kernel,
    [K_GEMM] = &gemm_kernel,
    [K_MATVEC] = &matvec_kernel,
    [K_CONV] = &conv_kernel,
    [K_ATTENTION] = &attention_kernel,
    [K_RECURRENCE] = &recurrence_kernel,
    [K_WINDOW] = &window_kernel,
    [K_NARROW] = &narrow_kernel,
    [K_WINOGRAD] = &winograd_kernel,
    [K_ARANGE] = &arange_kernel,
    [K_TAKE] = &take_kernel,
    [K_FLAT_INDEX] = &flat_index_kernel,
    [K_SCATTER] = &scatter_kernel,
    [K_CUMSUM] = &cumsum_kernel,
    [K_SEARCH] = &search_kernel,
    [K_LOOKOUT] = &lookout_kernel,
    [K_INTEGER] = &integer_kernel,
    [K_BYTE_WINDOW] = &byte_window_kernel,
    [K_EXTREMES] = &extremes_kernel,
    [K_SPREAD] = &spread_kernel,
    [K_SPANS] = &spans_kernel,
};
