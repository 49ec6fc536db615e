/* Runs of adjacent fp32, bf16 or fp16 items. */
#pragma once
#include "simd.h"

static inline void fill(float *dst, float value, int64_t count) {
    EACH_VECTOR(i, n, count, store_n(dst + i, splat(value), n));
}

INLINE void narrow_run(int type, uint16_t *dst, const float *src, int64_t count) {
#ifdef AVX2
    for (; type == T_BF16 && count >= 2 * LANES;
         count -= 2 * LANES, src += 2 * LANES, dst += 2 * LANES) {
        vf x = load(src), y = load(src + LANES);
        if (any((vi)_mm256_cmp_ps(x, y, _CMP_UNORD_Q))) break;
        __m256i both =
            _mm256_packus_epi32((__m256i)(round_bits(x) >> 16), (__m256i)(round_bits(y) >> 16));
        store(dst, (vf)_mm256_permute4x64_epi64(both, 0xd8));
    }
#endif
    EACH_VECTOR(i, n, count, store_as(type, dst, i, load_n(src + i, n), n));
}

static inline void read_run(int type, float *restrict dst, const char *base, int64_t offset,
                            int64_t count) {
    WITH_FLOAT(own, type,
               EACH_VECTOR(i, n, count, store_n(dst + i, load_as(own, base, offset + i, n), n)));
}

static inline void write_run(int type, char *base, int64_t offset, const float *src,
                             int64_t count) {
    if (type == T_F32) memmove((float *)base + offset, src, 4 * count);
    else WITH_NARROW(own, type, narrow_run(own, (uint16_t *)base + offset, src, count));
}

INLINE vf reduce_row(vf (*combine)(vf, vf), vf identity, int type, const char *src, int64_t count) {
    vf acc[4] = {identity, identity, identity, identity};
    int64_t done = 0;
    for (; done + 4 * LANES <= count; done += 4 * LANES) {
        UNROLL
        for (int j = 0; j < 4; j++)
            acc[j] = combine(acc[j], load_as(type, src, done + j * LANES, LANES));
    }
    EACH_VECTOR(
        i, n, count - done,
        acc[0] = combine(acc[0], pick(first_lanes(n), load_as(type, src, done + i, n), identity)));
    return fold(combine, combine(combine(acc[0], acc[1]), combine(acc[2], acc[3])));
}
