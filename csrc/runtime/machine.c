/* What the machine offers: the choice of kernels, and the return of memory. */
#include "runtime.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#ifdef __x86_64__
#include <cpuid.h>

/* Older compilers' __builtin_cpu_supports does not know it. */
static int has_f16c(void) {
    unsigned a, b, features, d;
    return __get_cpuid(1, &a, &b, &features, &d) && features & bit_F16C;
}
#endif

const kernel *const *ops_kernels = ops_portable_kernels;
int ops_dots;
static int has_avx512;

static int has_dots(void) {
#ifdef __x86_64__
    if (has_avx512) return __builtin_cpu_supports("avx512vnni");
#if KNOWS_AVX_VNNI
    return __builtin_cpu_supports("avxvnni");
#endif
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & 1 << 20; /* HWCAP_ASIMDDP */
#elif defined(__ARM_FEATURE_DOTPROD)
    return 1;
#endif
    return 0;
}

int ops_sums_pairs(void) {
#ifdef __x86_64__
    return ops_kernels != ops_portable_kernels && !ops_dots;
#else
    return 0;
#endif
}

int ops_select(int highest) {
    ops_kernels = ops_portable_kernels, has_avx512 = 0;
#ifdef __x86_64__
    if (highest >= 1 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        has_f16c()) {
        ops_kernels = ops_avx2_kernels;
        has_avx512 = highest >= 2 && __builtin_cpu_supports("avx512bw") &&
                     __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    }
    if (has_avx512) {
        static const kernel *wide[KERNELS];
        for (int k = 0; k < KERNELS; k++) wide[k] = ops_avx512_kernels[k] ?: ops_avx2_kernels[k];
        ops_kernels = wide;
    }
#elif defined(__aarch64__)
    if (highest >= 1) ops_kernels = ops_neon_kernels;
#endif
    ops_dots = highest >= 2 && ops_kernels != ops_portable_kernels && has_dots();
    return ops_kernels != ops_portable_kernels;
}

int ops_is_wide(int kernel) {
#ifdef __x86_64__
    return has_avx512 && ops_avx512_kernels[kernel];
#else
    return 0;
#endif
}

void ops_return_free_memory(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}
