/* Elementary functions of fp64 within about 2 ULP, with or without FMA. Polynomials are minimax
 * fits. Where there is a fast path, the slow one gives ordinary lanes the same bits. */
#pragma once
#include <float.h>

#include "simd.h"

#define DOUBLE_LANES (LANES / 2)

typedef double vd __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vq __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t vl __attribute__((vector_size(VECTOR_BYTES)));

/* As load_n and store_n. */
INLINE vd load_doubles(const double *p, int64_t n) {
    return (vd)(n >= DOUBLE_LANES ? load(p) : load_head((const float *)p, 2 * n));
}
INLINE void store_doubles(double *p, vd x, int64_t n) {
    store_n((float *)p, (vf)x, n >= DOUBLE_LANES ? LANES : 2 * n);
}

INLINE vd d_splat(double x) { return x - (vd){0}; }
INLINE vd d_magnitude(vd x) { return (vd)((vq)x & INT64_MAX); }
INLINE vq d_sign(vd x) { return (vq)x & 1ull << 63; }
INLINE vd d_with_sign(vd positive, vd sign) { return (vd)((vq)positive | d_sign(sign)); }

/* any_outside counts a NaN; any_over does not. */
#if VECTOR_BYTES == 64
INLINE vd d_madd(vd a, vd b, vd c) { return _mm512_fmadd_pd(a, b, c); }
INLINE vd d_pick(vl mask, vd a, vd b) { return (vd)((mask & (vl)a) | (~mask & (vl)b)); }
INLINE vd d_above(vd a, vd b) { return _mm512_max_pd(a, b); }
INLINE vd d_below(vd a, vd b) { return _mm512_min_pd(a, b); }
INLINE int any_outside(vd x, double low, double high) {
    return _mm512_mask_cmp_pd_mask(_mm512_cmp_pd_mask(x, d_splat(low), _CMP_GE_OQ), x,
                                   d_splat(high), _CMP_LE_OQ) != 0xff;
}
INLINE int any_over(vd x, double high) { return _mm512_cmp_pd_mask(x, d_splat(high), _CMP_GT_OQ); }
INLINE vd d_rint(vd x) { return _mm512_roundscale_pd(x, _MM_FROUND_NINT | _MM_FROUND_NO_EXC); }
INLINE vd d_floor(vd x) { return _mm512_roundscale_pd(x, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC); }
INLINE vd d_ceil(vd x) { return _mm512_roundscale_pd(x, _MM_FROUND_CEIL | _MM_FROUND_NO_EXC); }
#else
INLINE vd d_pick(vl mask, vd a, vd b) { return (vd)pick((vi)mask, (vf)a, (vf)b); }
INLINE int any_outside(vd x, double low, double high) {
    return any((vi) ~((x >= low) & (x <= high)));
}
INLINE int any_over(vd x, double high) { return any((vi)(x > high)); }
#ifdef AVX2
INLINE vd d_madd(vd a, vd b, vd c) { return _mm256_fmadd_pd(a, b, c); }
INLINE vd d_above(vd a, vd b) { return _mm256_max_pd(a, b); }
INLINE vd d_below(vd a, vd b) { return _mm256_min_pd(a, b); }
INLINE vd d_rint(vd x) { return _mm256_round_pd(x, _MM_FROUND_NINT | _MM_FROUND_NO_EXC); }
INLINE vd d_floor(vd x) { return _mm256_round_pd(x, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC); }
INLINE vd d_ceil(vd x) { return _mm256_round_pd(x, _MM_FROUND_CEIL | _MM_FROUND_NO_EXC); }
#else
#ifdef NEON
INLINE vd d_madd(vd a, vd b, vd c) { return vfmaq_f64(c, a, b); }
#else
INLINE vd d_madd(vd a, vd b, vd c) { return a * b + c; }
#endif
INLINE vd d_above(vd a, vd b) { return d_pick(a > b, a, b); }
INLINE vd d_below(vd a, vd b) { return d_pick(a < b, a, b); }
INLINE vd d_rint(vd x) {
    vd a = d_magnitude(x);
    return d_with_sign(d_pick(a < 0x1p52, a + 0x1p52 - 0x1p52, a), x);
}
INLINE vd d_floor(vd x) {
    vd nearest = d_rint(x);
    return d_pick(nearest > x, nearest - 1, nearest);
}
INLINE vd d_ceil(vd x) { return -d_floor(-x); }
#endif
#endif

/* Even and odd powers make two chains of half the latency. The last step joins them. */
INLINE vd d_horner(vd x, const double *c, int n) {
    vd square = x * x, sums[2] = {d_splat(c[0]), d_splat(c[1])};
    _Pragma("GCC unroll 32") for (int i = 2; i < n - 1; i++) sums[i & 1] =
        d_madd(sums[i & 1], square, d_splat(c[i]));
    return d_madd(d_madd(sums[~n & 1], x, sums[n & 1]), x, d_splat(c[n - 1]));
}
#define D_POLYNOMIAL(x, ...) \
    d_horner(x, (const double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}) / sizeof(double))

/* Adding this rounds to an integer n and leaves n + 1023 in the low bits, ready for d_two_to. */
#define D_ROUNDER (0x1.8p52 + 1023)
/* ln 2 in two parts, of which the first multiplies exactly. */
#define LN2_HIGH 0x1.62e42fefa4p-1
#define LN2_LOW -0x1.8432a1b0e2634p-43

INLINE vd d_two_to(vd shifted) { return (vd)((vq)shifted << 52); }

/* (e^r - 1 - r) / r^2, for |r| <= ln 2 / 2. */
INLINE vd d_exp_tail(vd r) {
    return D_POLYNOMIAL(r, 2.5054167906340915e-08, 2.762605995417732e-07, 2.755740637491357e-06,
                        2.4801505216250666e-05, 0.00019841269720176805, 0.001388888893161318,
                        0.008333333333389117, 0.04166666666657662, 0.1666666666666659,
                        0.5000000000000006);
}

/* Writes e^x as 2^k times the result, with k + D_ROUNDER in `shifted`. */
INLINE vd d_exp_parts(vd x, vd *shifted) {
    *shifted = d_madd(x, d_splat(M_LOG2E), d_splat(D_ROUNDER));
    vd k = *shifted - D_ROUNDER;
    vd r = d_madd(k, d_splat(-LN2_LOW), d_madd(k, d_splat(-LN2_HIGH), x));
    return d_madd(r * r, d_exp_tail(r), r) + 1;
}

INLINE vd d_exp(vd x) {
    vd shifted;
#if VECTOR_BYTES != 64
    if (__builtin_expect(!any_over(d_magnitude(x), 708), 1)) {
        vd y = d_exp_parts(x, &shifted);
        return y * d_two_to(shifted);
    }
#endif
    vd y = d_exp_parts(d_below(d_splat(710), d_above(d_splat(-746), x)), &shifted);
#if VECTOR_BYTES == 64
    return _mm512_scalef_pd(y, shifted - D_ROUNDER);
#else
    /* Scaling in two halves reaches both the denormals and infinity. */
    vd half = (shifted - D_ROUNDER) * 0.5 + D_ROUNDER;
    return y * d_two_to(half) * d_two_to(shifted - half + D_ROUNDER);
#endif
}

/* log(x) - (bias - 1023) ln 2, for finite normal x > 0. With s = f / (2 + f), log(1 + f) is
 * 2 atanh(s), and writing 2 s as f - s f keeps the division's error out of the leading term. */
INLINE vd d_log_normal(vd x, vd bias) {
    const uint64_t root_half = 0x3fe6a09e667f3bcd, one = 0x3ff0000000000000;
    vq bits = (vq)x + (one - root_half);
    vd k = (vd)(bits >> 52 | (vq)d_splat(0x1p52)) - (bias + 0x1p52);
    vd m = (vd)((bits & ((1ull << 52) - 1)) + root_half), f = m - 1, s = f / (m + 1), z = s * s;
    vd p = D_POLYNOMIAL(z, 0.14795828777716902, 0.15314067655307434, 0.18183563412465784,
                        0.2222219859680717, 0.2857142874207984, 0.3999999999941654,
                        0.6666666666666734);
    return d_madd(k, d_splat(LN2_HIGH), f + d_madd(s, d_madd(z, p, -f), k * LN2_LOW));
}

INLINE vd d_log(vd x) {
    if (__builtin_expect(!any_outside(x, DBL_MIN, DBL_MAX), 1))
        return d_log_normal(x, d_splat(1023));
    vl tiny = x < DBL_MIN;
    vd y =
        d_log_normal(d_pick(tiny, x * 0x1p54, x), d_pick(tiny, d_splat(1023 + 54), d_splat(1023)));
    y = d_pick(x > 0, y, d_pick(x == 0, d_splat(-INFINITY), d_splat(NAN)));
    return d_pick(x == INFINITY, x, y);
}

/* Out of line, so that the calls cost the fast path no registers. */
static __attribute__((noinline, cold, unused)) void huge_sines(double *y, const double *x,
                                                               double limit, int cosine) {
    for (int i = 0; i < DOUBLE_LANES; i++)
        if (fabs(x[i]) > limit) y[i] = cosine ? cos(x[i]) : sin(x[i]);
}

/* sin(x), or cos(x) if `cosine` is 1. The first 53 bits of pi / 2 come out exactly, and the rest
 * is long enough for the angles that lie nearest a multiple. Huge angles go to the C library. */
INLINE vd d_sine(vd x, int cosine) {
    vd a = d_magnitude(x), shifted = d_madd(a, d_splat(M_2_PI), d_splat(0x1.8p52 + cosine));
    vd k = shifted - (0x1.8p52 + cosine);
#if VECTOR_BYTES == 64 || defined(AVX2) || defined(NEON)
    const double limit = 0x1p36;
    vd r = d_madd(k, d_splat(-0x1.1a62633145c07p-54), d_madd(k, d_splat(-M_PI_2), a));
    r = d_madd(k, d_splat(0x1.f1976b7ed8fbcp-110), r);
#else
    const double limit = 1e7; /* so that k times 30 bits is exact */
    vd r = a - k * 0x1.921fb548p0 + k * 0x1.de974p-31 - k * 0x1.1a62633p-54 -
           k * 0x1.45c06e0e68948p-86;
#endif
    vd z = r * r;
    vd odd = d_madd(r * z,
                    D_POLYNOMIAL(z, 1.5896873542680076e-10, -2.505075971695697e-08,
                                 2.7557313704324766e-06, -0.00019841269829852355,
                                 0.008333333333322486, -0.16666666666666632),
                    r);
    vd even =
        D_POLYNOMIAL(z, -1.1359914825452038e-11, 2.087572896692088e-09, -2.755731439918823e-07,
                     2.480158728966689e-05, -0.001388888888887447, 0.0416666666666666, -0.5);
    vd y = d_pick(((vq)shifted & 1) != 0, d_madd(even, z, d_splat(1)), odd);
    y = (vd)((vq)y ^ d_sign((vd)((vq)shifted << 62 ^ (cosine ? (vq){0} : (vq)x))));
    if (!any_over(a, limit)) return y;
    double angles[DOUBLE_LANES], results[DOUBLE_LANES];
    store(angles, (vf)x), store(results, (vf)y);
    huge_sines(results, angles, limit, cosine);
    return (vd)load(results);
}
INLINE vd d_sin(vd x) { return d_sine(x, 0); }
INLINE vd d_cos(vd x) { return d_sine(x, 1); }

/* With |x| = n ln 2 / 2 + r, u = 2^-n and t = tanh(r), this is the addition formula arranged as
 * 1 - u plus a quotient. Rounding n mostly down keeps the quotient small, or else exactly t. */
INLINE vd d_tanh(vd x) {
    vd a = d_below(d_splat(20), d_magnitude(x));
    vd shifted = d_madd(a, d_splat(-2 * M_LOG2E), d_splat(0.45)) + D_ROUNDER, u = d_two_to(shifted);
    vd r = d_madd(shifted - D_ROUNDER, d_splat(M_LN2 / 2), a), z = r * r, base = 1 - u;
    vd t = d_madd(r * z,
                  D_POLYNOMIAL(z, 0.0004864924428126742, -0.0014357787136537554,
                               0.0035899991665562757, -0.008863103451805028, 0.021869483743440672,
                               -0.05396825387184883, 0.13333333333239447, -0.3333333333333302),
                  r);
    return d_with_sign(d_madd(u, d_madd(3 - u, t, -base) / d_madd(base, t, 1 + u), base), x);
}

/* erfc(a) is e^-(a + p) for one polynomial p, which needs less accuracy the smaller erfc gets.
 * The linear term takes r's two parts separately, or its rounding would show in small results. */
INLINE vd d_erf(vd x) {
    vd a = d_below(d_splat(6), d_magnitude(x));
    vd p =
        a * D_POLYNOMIAL(a, -3.602979024310803e-15, 1.6196614976223587e-13, -3.3742093303138006e-12,
                         4.3142771992082204e-11, -3.7716281632034843e-10, 2.3675041785024502e-09,
                         -1.0807334449479889e-08, 3.471322097495606e-08, -6.611575661061318e-08,
                         -1.0803315281743206e-08, 5.68921406582202e-07, -2.0346024971846714e-06,
                         3.1298464821418707e-06, 3.17264708818863e-06, -2.9577898754086407e-05,
                         6.442176861573199e-05, 2.5903926354408037e-05, -0.0005901322419253248,
                         0.0016962076255541201, -0.00020919484679532944, -0.01912844699382417,
                         0.10277260330135789, 0.6366197723675898, 0.12837916709551256);
    vd shifted = d_madd(a + p, d_splat(-M_LOG2E), d_splat(D_ROUNDER)), scale = d_two_to(shifted);
    vd head = d_madd(shifted - D_ROUNDER, d_splat(-M_LN2), -a), r = head - p;
    return d_with_sign(d_madd(-scale, head + d_madd(r * r, d_exp_tail(r), -p), 1 - scale), x);
}
