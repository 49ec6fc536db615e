/* Vectors, with an AVX-512, AVX2, NEON and portable form of whatever C has no operator for. */
#pragma once
#include <math.h>
#include <string.h>

#include "shapes.h"

#ifdef QUICK_BUILD /* slower kernels that compile sooner, for sanitizers and tests of installing \
                    */
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#ifdef AVX512
#define VECTOR_BYTES 64
#define LANES 16
#elif defined(NEON)
#define VECTOR_BYTES 16
#define LANES 4
#else
#define VECTOR_BYTES 32
#define LANES 8
#endif
#define EACH_LANE(i) for (int i = 0; i < LANES; i++)
#define UNROLLED(i, count) \
    UNROLL                 \
    for (int i = 0; i < (count); i++)
enum { PANEL_VECTORS = PANEL / LANES };

typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vh __attribute__((vector_size(VECTOR_BYTES / 2)));

#if VECTOR_BYTES == 64
INLINE vf splat(float x) { return _mm512_set1_ps(x); }
INLINE vi first_lanes(int64_t n) {
    return (vi){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} < (int32_t)n;
}
INLINE __mmask16 head_mask(int64_t n) { return (1u << n) - 1; }
#elif defined(NEON)
INLINE vf splat(float x) { return vdupq_n_f32(x); }
INLINE vi first_lanes(int64_t n) { return (vi){0, 1, 2, 3} < (int32_t)n; }
#else
INLINE vf splat(float x) { return (vf){x, x, x, x, x, x, x, x}; }
INLINE vi first_lanes(int64_t n) { return (vi){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)n; }
#endif

/* above(a, b) and below(a, b) are a maximum and a minimum that give b when either is NaN. */
#if VECTOR_BYTES == 64
INLINE vf load(const void *p) { return _mm512_loadu_ps(p); }
INLINE void store(void *p, vf x) { _mm512_storeu_ps(p, x); }
INLINE vf madd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
/* GCC keeps this on the comparison's mask register; an intrinsic takes it to a vector and back. */
INLINE vf pick(vi mask, vf a, vf b) { return (vf)((mask & (vi)a) | (~mask & (vi)b)); }
INLINE vf above(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf below(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf root(vf x) { return _mm512_sqrt_ps(x); }
INLINE int any(vi mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE vu widen_halves(vh x) { return (vu)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE vh narrow_halves(vu x) { return (vh)_mm512_cvtepi32_epi16((__m512i)x); }
INLINE vf load_head(const float *p, int64_t n) { return _mm512_maskz_loadu_ps(head_mask(n), p); }
#elif defined(AVX2)
INLINE vf load(const void *p) { return _mm256_loadu_ps(p); }
INLINE void store(void *p, vf x) { _mm256_storeu_ps(p, x); }
INLINE vf madd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf pick(vi mask, vf a, vf b) { return _mm256_blendv_ps(b, a, (vf)mask); }
INLINE vf above(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf below(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf root(vf x) { return _mm256_sqrt_ps(x); }
INLINE int any(vi mask) { return _mm256_movemask_ps((vf)mask); }
INLINE vu widen_halves(vh x) { return (vu)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE vh narrow_halves(vu x) {
    return (vh)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                _mm256_extracti128_si256((__m256i)x, 1));
}
INLINE vf load_head(const float *p, int64_t n) {
    return _mm256_maskload_ps(p, (__m256i)first_lanes(n));
}
#else
INLINE vf load(const void *p) {
    vf x;
    memcpy(&x, p, sizeof x);
    return x;
}
INLINE void store(void *p, vf x) { memcpy(p, &x, sizeof x); }
INLINE vf pick(vi mask, vf a, vf b) { return (vf)((mask & (vi)a) | (~mask & (vi)b)); }
INLINE vf above(vf a, vf b) { return pick(a > b, a, b); }
INLINE vf below(vf a, vf b) { return pick(a < b, a, b); }
#ifdef NEON
INLINE vf madd(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
INLINE vf root(vf x) { return vsqrtq_f32(x); }
INLINE int any(vi mask) { return vmaxvq_u32((vu)mask) != 0; }
#else
INLINE vf madd(vf a, vf b, vf c) { return a * b + c; }
INLINE vf root(vf x) {
    EACH_LANE (i) x[i] = sqrtf(x[i]);
    return x;
}
INLINE int any(vi mask) {
    int set = 0;
    EACH_LANE (i) set |= mask[i];
    return set;
}
#endif
INLINE vu widen_halves(vh x) { return __builtin_convertvector(x, vu); }
INLINE vh narrow_halves(vu x) { return __builtin_convertvector(x, vh); }
INLINE vf load_head(const float *p, int64_t n) {
    vf x = {0};
    memcpy(&x, p, 4 * n);
    return x;
}
#endif

/* Copies fewer than LANES items without a call; AVX2's masked store is very slow on AMD. */
INLINE void copy_head(void *to, const void *from, int64_t n, int size) {
    char *dst = to;
    const char *src = from;
    UNROLL
    for (int part = LANES / 2; part; part /= 2)
        if (n & part) {
            memcpy(dst, src, part * size);
            dst += part * size, src += part * size;
        }
}

/* load_n and store_n touch only the first n lanes' memory; other lanes load as zero. */
INLINE vf load_n(const float *p, int64_t n) { return n >= LANES ? load(p) : load_head(p, n); }
INLINE void store_n(float *p, vf x, int64_t n) {
    if (n >= LANES) store(p, x);
    else {
#if VECTOR_BYTES == 64
        _mm512_mask_storeu_ps(p, head_mask(n), x);
#else
        float lanes[LANES];
        store(lanes, x);
        copy_head(p, lanes, n, 4);
#endif
    }
}

/* Runs the statements for each vector of `count` items, with n a constant in all but the last. */
#define EACH_VECTOR(i, n, count, ...)                                      \
    do {                                                                   \
        int64_t i = 0;                                                     \
        _Pragma("GCC unroll 2") for (; i + LANES <= (count); i += LANES) { \
            const int64_t n = LANES;                                       \
            __VA_ARGS__;                                                   \
        }                                                                  \
        if (i < (count)) {                                                 \
            const int64_t n = ((count) - i) & (LANES - 1);                 \
            __VA_ARGS__;                                                   \
        }                                                                  \
    } while (0)

INLINE vf magnitude(vf x) { return (vf)((vi)x & 0x7fffffff); }
INLINE vf with_sign(vf positive, vf sign) { return (vf)((vu)positive | ((vu)sign & 0x80000000u)); }
INLINE vf maximum(vf a, vf b) { return pick(a != a, a, above(a, b)); }
INLINE vf minimum(vf a, vf b) { return pick(a != a, a, below(a, b)); }
INLINE vf add(vf a, vf b) { return a + b; }

/* Combines the lanes, leaving the result in all of them. */
INLINE vf fold(vf (*combine)(vf, vf), vf x) {
#if VECTOR_BYTES == 64
    x = combine(x, _mm512_shuffle_f32x4(x, x, 0x4e));
    x = combine(x, _mm512_shuffle_f32x4(x, x, 0xb1));
    x = combine(x, _mm512_permute_ps(x, 0x4e));
    return combine(x, _mm512_permute_ps(x, 0xb1));
#elif defined(NEON)
    x = combine(x, vextq_f32(x, x, 2));
    return combine(x, vrev64q_f32(x));
#else
    x = combine(x, (vf){x[4], x[5], x[6], x[7], x[0], x[1], x[2], x[3]});
    x = combine(x, (vf){x[2], x[3], x[0], x[1], x[6], x[7], x[4], x[5]});
    return combine(x, (vf){x[1], x[0], x[3], x[2], x[5], x[4], x[7], x[6]});
#endif
}

/* Lane i of the result is the sum of x[i]'s lanes. */
INLINE vf lane_sums(const vf *x) {
#ifdef AVX2
    vf low = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    vf high = _mm256_hadd_ps(_mm256_hadd_ps(x[4], x[5]), _mm256_hadd_ps(x[6], x[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
#elif defined(AVX512)
    vf v[LANES]; /* each round halves the vectors, and the lanes that each sum is spread over */
    const vi evens = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    UNROLLED (i, LANES) v[i] = x[i];
    UNROLL
    for (int count = LANES / 2; count; count /= 2)
        UNROLLED (i, count)
            v[i] = _mm512_permutex2var_ps(v[2 * i], (__m512i)evens, v[2 * i + 1]) +
                   _mm512_permutex2var_ps(v[2 * i], (__m512i)(evens + 1), v[2 * i + 1]);
    return v[0];
#elif defined(NEON)
    return vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3]));
#else
    vf sums;
    EACH_LANE (i) sums[i] = fold(add, x[i])[0];
    return sums;
#endif
}

/* Nearest even in the upper 16 bits. A NaN is made quiet instead, or it could round to infinity. */
INLINE vu round_bits(vf x) { return (vu)x + 0x7fff + ((vu)x >> 16 & 1); }
INLINE vu bf16_bits(vf x) { return (vu)pick(x != x, (vf)((vu)x | 0x400000), (vf)round_bits(x)); }

/* fp16 keeps its denormals, and is rounded to nearest even. */
#if VECTOR_BYTES == 64
INLINE vf from_f16(vh x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE vh to_f16(vf x) { return (vh)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(AVX2)
INLINE vf from_f16(vh x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE vh to_f16(vf x) { return (vh)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(NEON)
INLINE vf from_f16(vh x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE vh to_f16(vf x) { return (vh)vcvt_f16_f32(x); }
#else
/* The exponents' biases differ by 112. These are too long to repeat in every kernel. */
static __attribute__((noinline)) vf from_f16(vh x) {
    vu bits = widen_halves(x), rebiased = ((bits & 0x7fff) << 13) + (112 << 23);
    vf size = (vf)rebiased, denormal = (vf)(rebiased + (1 << 23)) - 0x1p-14f;
    size = pick(size >= 0x1p16f, (vf)(rebiased + (112 << 23)), size);
    return with_sign(pick(size < 0x1p-14f, denormal, size), (vf)(bits << 16));
}
static __attribute__((noinline)) vh to_f16(vf x) {
    vf size = below(magnitude(x), splat(0x1p16f));
    vu normal = ((vu)size - (112 << 23) + 0xfff + ((vu)size >> 13 & 1)) >> 13;
    vu denormal = (vu)(size + 0.5f) - (vu)splat(0.5f); /* the sum's last place is a denormal's */
    vu bits = (vu)pick(size < 0x1p-14f, (vf)denormal, (vf)normal) | ((vu)(x != x) & 0x200);
    return narrow_halves(bits | ((vu)x >> 16 & 0x8000));
}
#endif

/* Runs the statements with `name` a constant for the type of float, which spares loops a test. */
#define WITH_FLOAT(name, type, ...)                  \
    do {                                             \
        if ((type) == T_F32) {                       \
            const int name = T_F32;                  \
            __VA_ARGS__;                             \
        } else WITH_NARROW(name, type, __VA_ARGS__); \
    } while (0)
#define WITH_NARROW(name, type, ...) \
    do {                             \
        if ((type) == T_BF16) {      \
            const int name = T_BF16; \
            __VA_ARGS__;             \
        } else {                     \
            const int name = T_F16;  \
            __VA_ARGS__;             \
        }                            \
    } while (0)

/* Reads or writes n items from index i of an fp32, bf16 or fp16 array. */
INLINE vf load_as(int type, const void *p, int64_t i, int64_t n) {
    if (type == T_F32) return load_n((const float *)p + i, n);
    vh halves = {0};
    if (n >= LANES) memcpy(&halves, (const uint16_t *)p + i, sizeof halves);
#if VECTOR_BYTES == 64
    else halves = (vh)_mm256_maskz_loadu_epi16(head_mask(n), (const uint16_t *)p + i);
#else
    else copy_head(&halves, (const uint16_t *)p + i, n, 2);
#endif
    return type == T_F16 ? from_f16(halves) : (vf)(widen_halves(halves) << 16);
}
INLINE void store_as(int type, void *p, int64_t i, vf x, int64_t n) {
    if (type == T_F32) {
        store_n((float *)p + i, x, n);
        return;
    }
    vh halves = type == T_F16 ? to_f16(x) : narrow_halves(bf16_bits(x) >> 16);
    if (n >= LANES) memcpy((uint16_t *)p + i, &halves, sizeof halves);
#if VECTOR_BYTES == 64
    else _mm256_mask_storeu_epi16((uint16_t *)p + i, head_mask(n), (__m256i)halves);
#else
    else copy_head((uint16_t *)p + i, &halves, n, 2);
#endif
}
INLINE int64_t float_size(int type) { return type == T_F32 ? 4 : 2; }
