/* Elementary functions within a few ULP, keeping NaN. Polynomials are minimax fits. */
#pragma once
#include "simd.h"

INLINE vf horner(vf x, const float *c, int n) {
    vf sum = splat(c[0]);
    UNROLL
    for (int i = 1; i < n; i++) sum = madd(sum, x, splat(c[i]));
    return sum;
}
#define POLYNOMIAL(x, ...) \
    horner(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

/* Adding this rounds to an integer and leaves it in the low bits. */
#define ROUNDER 12582912.0f

INLINE vf two_to(vi n) { return (vf)((vu)(n + 127) << 23); }

/* Writes x as n ln 2 + r and returns e^r - 1. */
INLINE vf exp_parts(vf x, vi *n) {
    vf shifted = madd(x, splat(1.44269504f), splat(ROUNDER)), k = shifted - ROUNDER;
    vf r = madd(k, splat(2.12194440e-4f), madd(k, splat(-0.693359375f), x));
    *n = (vi)((vu)shifted << 10) >> 10;
    return madd(
        r * r, POLYNOMIAL(r, 1.39458664e-3f, 8.36659223e-3f, 0.0416662879f, 0.166665435f, 0.5f), r);
}

/* Scaling in two halves reaches both the denormals and infinity. */
INLINE vf v_exp(vf x) {
    vi n;
    vf p = exp_parts(below(splat(89), above(splat(-105), x)), &n), half = two_to(n >> 1);
    return madd(p, half, half) * two_to(n - (n >> 1));
}

/* For x <= 0. Results under 1e-38 are zero. */
INLINE vf exp_negative(vf x) {
    vi n;
    vf p = exp_parts(above(splat(-88), x), &n), scale = two_to(n);
    return madd(p, scale, scale);
}

enum { LEAST_NORMAL_POWER = -87 };

/* For x <= 0, down through the denormals. They are slow, and masked scores lie far below them. */
INLINE vf exp_gradual(vf x) {
    return __builtin_expect(any(magnitude(x + 96) < 9), 0) ? v_exp(x) : exp_negative(x);
}

/* For x <= 88, which elu and tanh keep to. */
INLINE vf v_expm1(vf x) {
    vi n;
    vf p = exp_parts(below(splat(88), above(splat(-88), x)), &n), scale = two_to(n);
    return madd(p, scale, scale - 1);
}

/* log(x) + shift ln 2, for finite normal x > 0. */
INLINE vf log_normal(vf x, vf shift) {
    vi exponent = (vi)((vu)x - 0x3f3504f3) >> 23;
    vf f = (vf)((vu)x - ((vu)exponent << 23)) - 1;
    vf p = POLYNOMIAL(f, 0.0897963196f, -0.144270107f, 0.14883703f, -0.165517718f, 0.199634746f,
                      -0.250025839f, 0.333339334f, -0.499999821f);
    return madd(__builtin_convertvector(exponent, vf) + shift, splat(0.693147181f),
                madd(f * f, p, f));
}

INLINE vf v_log(vf x) {
    if (!any(~((x >= 0x1p-126f) & (x < INFINITY)))) return log_normal(x, splat(0));
    vi tiny = x < 0x1p-126f;
    vf y = log_normal(pick(tiny, x * 0x1p24f, x), pick(tiny, splat(-24), splat(0)));
    y = pick(x > 0, y, pick(x == 0, splat(-INFINITY), splat(NAN)));
    return pick(x == INFINITY, x, y);
}

INLINE vf v_tanh(vf x) {
    vi n;
    vf a = below(splat(10), magnitude(x)), p = exp_parts(a + a, &n), scale = two_to(n);
    vf e = madd(p, scale, scale - 1);
    return with_sign(e / (e + 2), x);
}

INLINE vf v_sigmoid(vf x) {
    vf e = exp_gradual(-magnitude(x));
    return pick(x < 0, e, splat(1)) / (e + 1);
}

/* A full-range exponential, since x lifts denormal factors back into the normal range. */
INLINE vf v_silu(vf x) {
    vf e = v_exp(-magnitude(x));
    return x * (pick(x < 0, e, splat(1)) / (e + 1));
}

INLINE vf v_leaky_relu(vf x, vf slope) { return pick(x > 0, x, x * slope); }

INLINE vf v_hard_swish(vf x, vf offset, vf slope) {
    return x * below(splat(1), above(splat(0), (x + offset) * slope));
}

INLINE vf v_softplus(vf x) {
    vf e = exp_gradual(-magnitude(x)), u = e + 1;
    return above(splat(0), x) + (log_normal(u, splat(0)) + (e - (u - 1)) / u);
}

INLINE vf v_erf(vf x) {
    vf a = below(splat(4), magnitude(x));
    vf near = a * POLYNOMIAL(a * a, 7.88912294e-5f, -8.02084222e-4f, 5.18953567e-3f, -0.0268544443f,
                             0.112836003f, -0.37612626f, 1.12837911f);
    vf log_erfc = POLYNOMIAL(a, 1.54234469e-4f, -2.63903197e-3f, 0.0206309874f, -0.100642867f,
                             -0.64091593f, -1.12545931f, -7.33603956e-4f);
    return with_sign(pick(a < 1, near, 1 - exp_negative(log_erfc)), x);
}

/* The normal distribution's tail is 2 to the power of a polynomial, which spares a division.
 * It is held 2^32 times too large until x has multiplied it, so that it reaches the denormals. */
INLINE vf v_gelu(vf x) {
    vf power =
        POLYNOMIAL(below(splat(15), magnitude(x)), -3.8905381e-7f, 3.16180049e-5f, -7.32094166e-4f,
                   7.92425871e-3f, -0.0531398579f, -0.458984315f, -1.15113318f, -0.999999464f);
    power = above(splat(-159), power);
    vf shifted = power + (ROUNDER + 159), r = power - (shifted - (ROUNDER + 159));
    vf tail = (vf)((vu)shifted << 23) * POLYNOMIAL(r, 1.32642558e-3f, 9.67152044e-3f, 0.0555073507f,
                                                   0.240222424f, 0.693147004f, 1.0f);
    return pick(x < 0, x * tail * 0x1p-32f, x * madd(tail, splat(-0x1p-32f), splat(1)));
}

INLINE vf v_gelu_tanh(vf x) {
    return x * v_sigmoid(x * madd(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

/* Moves gelu's tail past the denormals, from where 1 + erf and 1 + tanh are zero in any type. */
INLINE vf cancelled(vf x) { return pick(x < -8.5f, x - 8, x); }

/* From 2^23 up every float is whole; below it, adding 2^23 rounds to the nearest even. */
INLINE vf v_rint(vf x) {
    vf a = magnitude(x);
    return with_sign(pick(a < 0x1p23f, a + 0x1p23f - 0x1p23f, a), x);
}

INLINE vf v_floor(vf x) {
    vf nearest = v_rint(x);
    return pick(nearest > x, nearest - 1, nearest);
}

/* sin(x), or cos(x) if `cosine` is 1. Quarter turns are taken out in fp64, with pi / 2 in two parts
 * of which the first multiplies exactly. The series are Taylor's. Huge angles go to the C library.
 */
INLINE vf v_sine(vf x, int cosine) {
    typedef double doubled __attribute__((vector_size(2 * VECTOR_BYTES)));
    vi huge = magnitude(x) > 0x1p26f;
    doubled angle = __builtin_convertvector(pick(huge | (x != x), splat(0), magnitude(x)), doubled);
    vi turns = __builtin_convertvector(angle * 0.6366197723675814 + 0.5, vi);
    doubled k = __builtin_convertvector(turns, doubled);
    vf r = __builtin_convertvector(angle - k * 0x1.921fb5p0 - k * 0x1.110b4611a6263p-26, vf),
       z = r * r;
    vf odd = madd(r * z, POLYNOMIAL(z, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6), r);
    vf even = POLYNOMIAL(z, -1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f);
    turns += cosine;
    vu sign = ((vu)turns << 30 ^ (cosine ? (vu){0} : (vu)x)) & 0x80000000u;
    vf y = pick(x != x, x, (vf)((vu)pick((turns & 1) != 0, even, odd) ^ sign));
    if (any(huge))
        EACH_LANE (i)
            if (huge[i]) y[i] = cosine ? cosf(x[i]) : sinf(x[i]);
    return y;
}
