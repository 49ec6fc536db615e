/* The CPU's limit for arithmetic: multiply-adds on registers alone, at its widest vectors. */
#include <stdint.h>

#define SPIN(name, lanes, ...)                                                                   \
    __VA_ARGS__ static double name(int64_t rounds) {                                             \
        typedef float vector __attribute__((vector_size(4 * lanes)));                            \
        volatile float source = 0.5f;                                                            \
        vector sums[12], half = source - (vector){0};                                            \
        for (int i = 0; i < 12; i++) sums[i] = source - (vector){0};                             \
        for (int64_t round = 0; round < rounds; round++)                                         \
            _Pragma("GCC unroll 12") for (int i = 0; i < 12; i++) sums[i] = MADD(sums[i], half); \
        for (int i = 0; i < 12; i++)                                                             \
            for (int lane = 0; lane < lanes; lane++) source += sums[i][lane];                    \
        return 2.0 * lanes * 12 * rounds;                                                        \
    }

#if defined(__aarch64__)
#include <arm_neon.h>
#define MADD(x, y) vfmaq_f32(x, y, y)
#else
#define MADD(x, y) (x * y + y)
#endif
SPIN(spin_portable, 4)

#ifdef __x86_64__
#include <immintrin.h>
#undef MADD
#define MADD(x, y) _mm256_fmadd_ps(x, y, y)
SPIN(spin_avx2, 8, __attribute__((target("avx2,fma"))))
#undef MADD
#define MADD(x, y) _mm512_fmadd_ps(x, y, y)
SPIN(spin_avx512, 16, __attribute__((target("avx512f"))))
#endif

double ops_spin(int64_t rounds, int threads) {
    double (*spin)(int64_t) = spin_portable, flops = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) spin = spin_avx2;
    if (__builtin_cpu_supports("avx512f")) spin = spin_avx512;
#endif
#pragma omp parallel num_threads(threads) reduction(+ : flops)
    flops += spin(rounds);
    return flops;
}
