/* Bytes as vectors: reading and writing them, and summing their products four to a lane. */
#pragma once
#include "simd.h"

typedef int16_t vs __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vw __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t lane_bytes __attribute__((vector_size(LANES)));

/* A panel of bytes has its terms in quads: four for each column in turn. Two quads are an octet. */
enum { QUAD_BYTES = 4 * PANEL };

INLINE vi load_words(const void *p) { return (vi)load(p); }
INLINE vi splat_word(const void *p) {
    int32_t word;
    memcpy(&word, p, 4);
    return (vi){0} + word;
}
INLINE vf to_floats(vi x) { return __builtin_convertvector(x, vf); }

/* n items of T_U8 or T_I8. */
INLINE vi load_bytes(int type, const void *p, int64_t n) {
    uint8_t head[LANES] = {0};
    if (n < LANES) copy_head(head, p, n, 1), p = head;
#ifdef AVX512
    __m128i x = _mm_loadu_si128(p);
    return (vi)(type == T_U8 ? _mm512_cvtepu8_epi32(x) : _mm512_cvtepi8_epi32(x));
#elif defined(AVX2)
    __m128i x = _mm_loadl_epi64(p);
    return (vi)(type == T_U8 ? _mm256_cvtepu8_epi32(x) : _mm256_cvtepi8_epi32(x));
#else
    lane_bytes bytes;
    memcpy(&bytes, p, LANES);
    vi x = __builtin_convertvector(bytes, vi);
    return type == T_U8 ? x : (x ^ 128) - 128;
#endif
}

/* The low byte of each of the first n lanes. */
INLINE void store_bytes(void *p, vi x, int64_t n) {
#ifdef AVX2
    __m256i low = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    __m128i bytes =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#else
    lane_bytes bytes = __builtin_convertvector(x, lane_bytes);
#endif
    if (n >= LANES) memcpy(p, &bytes, LANES);
    else copy_head(p, &bytes, n, 1);
}

/* Adding this rounds a small number to the nearest even integer, which is then its low bits. */
#define ROUNDER 12582912.0f

/* NaN gives `low`. */
INLINE vf saturate(vf x, vf low, vf high) { return below(above(x, low), high); }
INLINE vf snap(vf x, vf low, vf high) { return saturate(x, low, high) + ROUNDER - ROUNDER; }

/* Rounds, adds `zero` and saturates to T_U8 or T_I8: four whole vectors, or n lanes of one. */
INLINE void store_rounded(int type, char *p, const vf *x, int zero, const int vectors, int64_t n) {
    const int lowest = type == T_I8 ? -128 : 0;
    const vf low = splat(lowest - zero), high = low + 255.0f;
#ifdef AVX2
    if (vectors == 4) { /* packing saturates, and NaN converts to the lowest integer */
        __m256i whole[4], halves[2];
        UNROLLED (v, 4) whole[v] = _mm256_cvtps_epi32(below(high, x[v]));
        UNROLLED (v, 2)
            halves[v] = _mm256_adds_epi16(_mm256_packs_epi32(whole[2 * v], whole[2 * v + 1]),
                                          _mm256_set1_epi16(zero - lowest));
        __m256i bytes = _mm256_packus_epi16(halves[0], halves[1]) ^ _mm256_set1_epi8(lowest);
        store(p, (vf)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
        return;
    }
#endif
    UNROLLED (v, vectors)
        store_bytes(p + v * LANES, (vi)(saturate(x[v], low, high) + ROUNDER) + zero, n);
}

/* Vector v of items from each of two places, side by side in 16 bits. There are four whole
 * vectors, or n lanes of one. */
INLINE vs load_pairs(int type, const char *a, const char *b, const int v, const int vectors,
                     int64_t n) {
#ifdef AVX2
    if (vectors == 4) { /* two vectors share their loads */
        __m128i x = _mm_loadu_si128((const __m128i *)a + v / 2),
                y = _mm_loadu_si128((const __m128i *)b + v / 2);
        __m128i both = v % 2 ? _mm_unpackhi_epi8(x, y) : _mm_unpacklo_epi8(x, y);
        return (vs)(type == T_U8 ? _mm256_cvtepu8_epi16(both) : _mm256_cvtepi8_epi16(both));
    }
#endif
    a += v * LANES, b += v * LANES;
    return (vs)((vu)(load_bytes(type, a, n) & 0xffff) | (vu)load_bytes(type, b, n) << 16);
}

/* In a dot product x86 takes one side unsigned, and Arm both signed. That side is "shifted": it
 * holds 0 to 255, less SHIFT. */
#ifdef NEON
enum { SHIFT = 128, SHIFTED = T_I8 };
#else
enum { SHIFT = 0, SHIFTED = T_U8 };
#endif

/* Each lane's two products of 16-bit halves, summed. */
INLINE vi half_products(vs a, vs b) {
#ifdef AVX512
    return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(AVX2)
    return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(NEON)
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
#else
    return ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16) + ((vi)a >> 16) * ((vi)b >> 16);
#endif
}
INLINE vs odd_bytes(int type, vi x) { return type == T_U8 ? (vs)((vw)x >> 8) : (vs)x >> 8; }
INLINE vs even_bytes(int type, vi x) {
    return type == T_U8 ? (vs)x & 255 : odd_bytes(type, (vi)((vw)x << 8));
}

/* Adds each lane's four products. The instruction for that is written out, so that only this one
 * needs the CPU to have it. */
INLINE vi dot(const int instruction, vi sums, vi shifted, vi s) {
    if (!instruction)
        return sums + half_products(even_bytes(SHIFTED, shifted), even_bytes(T_I8, s)) +
               half_products(odd_bytes(SHIFTED, shifted), odd_bytes(T_I8, s));
#ifdef AVX512
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(shifted), "v"(s));
#elif defined(AVX2) && KNOWS_AVX_VNNI
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(shifted), "x"(s));
#elif defined(NEON)
    __asm__(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b"
            : "+w"(sums)
            : "w"(shifted), "w"(s));
#endif
    return sums;
}

/* Without that instruction x86 is quickest with sums of two products in 16 bits, which saturate. */
#if defined(AVX512) || defined(AVX2)
#define SUMS_PAIRS 1
INLINE vs pair_sums(vi u, vi s) {
#ifdef AVX512
    return (vs)_mm512_maddubs_epi16((__m512i)u, (__m512i)s);
#else
    return (vs)_mm256_maddubs_epi16((__m256i)u, (__m256i)s);
#endif
}
#else
#define SUMS_PAIRS 0
#endif
INLINE vi widen_pairs(vs x) { return half_products(x, (vs){0} + 1); }

/* Keeps the compiler from regrouping a tile's sums, which would spill them. */
INLINE vi settled(vi x) {
#if SUMS_PAIRS
    __asm__("" : "+v"(x));
#endif
    return x;
}
