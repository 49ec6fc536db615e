/* From exact sums to a result: scale, bias, residual, clamp, and maybe bytes again. */
#pragma once
#include "endings.h"
#include "integer_tiles.h"

typedef struct {
    integer_options options;
    int out_type, residual_type, bias_type, w_zero_type;
    int64_t out_row, residual_row, scale_step, w_zero_step;
} integer_ending;

static integer_ending integer_ending_of(const request *r) {
    const tensor *t = r->operands;
    return (integer_ending){*(const integer_options *)r->options,
                            t[INTEGER_OUT].type,
                            t[INTEGER_RESIDUAL].type,
                            t[INTEGER_BIAS].type,
                            t[INTEGER_W_ZERO].type,
                            pitch(&t[INTEGER_OUT], 2),
                            pitch(&t[INTEGER_RESIDUAL], 2),
                            pitch(&t[INTEGER_SCALE], 1),
                            pitch(&t[INTEGER_W_ZERO], 1)};
}

INLINE int64_t item_bytes(int type) { return type == T_U8 || type == T_I8 ? 1 : 4; }

INLINE int zero_point(int type, const char *zero) {
    return !zero ? 0 : type == T_U8 ? *(const uint8_t *)zero : *(const int8_t *)zero;
}

/* Sums, in rows SUMS_ROW apart, for `m` rows of the result from `row` and `n` columns from
 * `column`. `start` is added to each row, and each of the `row_sums` is taken away times w's zero
 * points. */
typedef struct {
    int64_t row, column, m, n;
    const int32_t *sums, *start, *row_sums;
} strip;

/* What belongs to a vector of columns. */
typedef struct {
    vu start, w_zero;
    vf scale, shift;
} columns;

INLINE columns columns_of(const integer_ending *e, char *const *operands, const strip *s, int64_t i,
                          int64_t n) {
    const float *scales = (const float *)operands[INTEGER_SCALE];
    const float *bias = (const float *)operands[INTEGER_BIAS], divisor = e->options.divisor;
    const int64_t column = s->column + i;
    columns c = {(vu)load_words(s->start + i)};
    if (scales) c.scale = (e->scale_step ? load_n(scales + column, n) : splat(*scales)) / divisor;
    if (bias && e->bias_type == T_I32) c.start += (vu)load_n(bias + column, n);
    else if (bias) c.shift = load_n(bias + column, n) / divisor;
    if (s->row_sums) {
        const char *zeros = operands[INTEGER_W_ZERO];
        vi given = e->w_zero_step ? load_bytes(e->w_zero_type, zeros + column, n)
                                  : (vi){0} + zero_point(e->w_zero_type, zeros);
        c.w_zero = (vu)(e->w_zero_type == T_U8 ? given - 128 : given);
    }
    return c;
}

/* Down four whole vectors of columns, or n lanes of one. A `plain` ending only scales. */
INLINE void finish_columns(const integer_ending *e, char *const *operands, const strip *s,
                           int64_t i, const int vectors, int64_t n, const int to_bytes,
                           const int plain) {
    const integer_options o = e->options;
    const int out_type = e->out_type, residual_type = e->residual_type;
    const int scaled = plain || operands[INTEGER_SCALE];
    const int64_t m = s->m, size = to_bytes ? 1 : 4, residual_size = item_bytes(residual_type);
    const int64_t out_row = e->out_row * size, residual_row = e->residual_row * residual_size;
    const int32_t *sums = s->sums + i, *row_sums = plain ? NULL : s->row_sums;
    char *out = operands[INTEGER_OUT] + s->row * out_row + (s->column + i) * size;
    const char *residual = plain ? NULL : operands[INTEGER_RESIDUAL];
    if (residual) residual += s->row * residual_row + (s->column + i) * residual_size;
    columns c[4];
    UNROLLED (v, vectors) c[v] = columns_of(e, operands, s, i + v * LANES, n);
    for (int64_t r = 0; r < m; r++, sums += SUMS_ROW, out += out_row) {
        vu total[4];
        vf y[4];
        UNROLLED (v, vectors) total[v] = (vu)load_words(sums + v * LANES) + c[v].start;
        if (row_sums)
            UNROLLED (v, vectors) total[v] -= c[v].w_zero * (uint32_t)row_sums[r];
        UNROLLED (v, vectors)
            y[v] = scaled ? madd(to_floats((vi)total[v]), c[v].scale, c[v].shift) : (vf)total[v];
        if (!plain && o.step)
            UNROLLED (v, vectors)
                y[v] = snap(y[v], splat(o.step_low), splat(o.step_low + 255)) * o.step;
        const char *x = residual ? residual + r * residual_row : NULL;
        if (x && residual_type == T_F32)
            UNROLLED (v, vectors) y[v] += load_n((const float *)x + v * LANES, n);
        else if (x)
            UNROLLED (v, vectors)
                y[v] =
                    madd(to_floats(load_bytes(residual_type, x + v * LANES, n) - o.residual_zero),
                         splat(o.residual_scale), y[v]);
        if (!plain && o.ending.clamp)
            UNROLLED (v, vectors) y[v] = clamped(o.ending.low, o.ending.high, y[v]);
        if (!plain && to_bytes)
            UNROLLED (v, vectors) y[v] *= o.factor;
        if (to_bytes) store_rounded(out_type, out, y, o.zero, vectors, n);
        else
            UNROLLED (v, vectors) store_n((float *)out + v * LANES, y[v], n);
    }
}

INLINE void finish_strip_as(const integer_ending *e, char *const *operands, const strip *s,
                            const int to_bytes, const int plain) {
    int64_t i = 0;
    for (; i + 4 * LANES <= s->n; i += 4 * LANES)
        finish_columns(e, operands, s, i, 4, LANES, to_bytes, plain);
    for (; i + LANES <= s->n; i += LANES)
        finish_columns(e, operands, s, i, 1, LANES, to_bytes, plain);
}

static void finish_strip(const integer_ending *e, char *const *operands, const strip *s) {
    const integer_options *o = &e->options;
    const int to_bytes = item_bytes(e->out_type) == 1, left = s->n & (LANES - 1);
    const int plain = operands[INTEGER_SCALE] && !operands[INTEGER_RESIDUAL] && !s->row_sums &&
                      !o->step && !o->ending.clamp;
    if (plain && to_bytes) finish_strip_as(e, operands, s, 1, 1);
    else if (plain) finish_strip_as(e, operands, s, 0, 1);
    else if (to_bytes) finish_strip_as(e, operands, s, 1, 0);
    else finish_strip_as(e, operands, s, 0, 0);
    if (left) finish_columns(e, operands, s, s->n - left, 1, left, to_bytes, 0);
}

/* Only an fp32 result has an activation. */
static void activate_sums(const integer_ending *e, char *out, int64_t row, int64_t m,
                          int64_t column, int64_t n) {
    activate(&e->options.ending, (float *)out + row * e->out_row + column, m, n, e->out_row);
}
