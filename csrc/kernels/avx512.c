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
#include "byte_windows.h"
#include "coded.h"
#include "integers.h"
#include "lookout.h"
#include "map.h"
#include "matvec.h"
#include "spread.h"

const coded_routines ops_avx512_coded = {decode, multiply_tile};
const kernel *const ops_avx512_kernels[KERNELS] = {
    [K_LOOKOUT] = &lookout_kernel,         [K_MAP] = &map_kernel,
    [K_MATVEC] = &matvec_kernel,           [K_INTEGER] = &integer_kernel,
    [K_BYTE_WINDOW] = &byte_window_kernel, [K_EXTREMES] = &extremes_kernel,
    [K_SPREAD] = &spread_kernel,
};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
