/* Some of the kernels again, for CPUs that report AVX-512 at run time. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma,prefer-vector-width=512")
#endif

#define AVX512
#include "attention.h"
#include "byte_windows.h"
#include "gemm.h"
#include "integers.h"
#include "lookout.h"
#include "map.h"
#include "matvec.h"
#include "pooling.h"
#include "recurrence.h"
#include "rows.h"
#include "spread.h"
#include "winograd.h"

const kernel *const ops_avx512_kernels[KERNELS] = {
    [K_MAP] = &map_kernel,
    [K_SOFTMAX] = &softmax_kernel,
    [K_NORM] = &norm_kernel,
    [K_GEMM] = &gemm_kernel,
    [K_MATVEC] = &matvec_kernel,
    [K_CONV] = &conv_kernel,
    [K_ATTENTION] = &attention_kernel,
    [K_RECURRENCE] = &recurrence_kernel,
    [K_WINDOW] = &window_kernel,
    [K_WINOGRAD] = &winograd_kernel,
    [K_LOOKOUT] = &lookout_kernel,
    [K_INTEGER] = &integer_kernel,
    [K_BYTE_WINDOW] = &byte_window_kernel,
    [K_EXTREMES] = &extremes_kernel,
    [K_SPREAD] = &spread_kernel,
};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
