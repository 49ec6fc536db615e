/* From exact sums to a result: scale, bias, residual, clamp, and maybe bytes again. */
#pragma once
#include "integer_tiles.h"
#include "loops.h"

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

/* Sums, in rows SUMS_ROW apart, for `m` rows of the result from `row` and `n` columns from
 * `column`. `start` is added to each row, and each of the `row_sums` is taken away times w's zero
 * points. */
typedef struct {
    int64_t row, column, m, n;
    const int32_t *sums, *start, *row_sums;
} strip;

/* A vector of columns at a time, so that what belongs to them stays in registers. */
INLINE void finish_columns(const integer_ending *e, char *const *operands, const strip *s,
                           int64_t i, int64_t n, const int to_bytes, const int plain) {
    const integer_options o = e->options;
    const int64_t column = s->column + i, m = s->m, size = to_bytes ? 1 : 4;
    const int residual_type = e->residual_type;
    const float *scales = (const float *)operands[INTEGER_SCALE];
    const float *bias = (const float *)operands[INTEGER_BIAS];
    const int32_t *sums = s->sums + i, *row_sums = plain ? NULL : s->row_sums;
    char *out = operands[INTEGER_OUT] + (s->row * e->out_row + column) * size;
    const char *residual = plain ? NULL : operands[INTEGER_RESIDUAL];
    const int64_t out_row = e->out_row * size,
                  residual_row = e->residual_row * item_bytes(residual_type);
    if (residual) residual += s->row * residual_row + column * item_bytes(residual_type);

    vu start = (vu)load_words(s->start + i), w_zero = {0};
    vf scale = {0}, shift = {0};
    if (scales) scale = (e->scale_step ? load_n(scales + column, n) : splat(*scales)) / o.divisor;
    if (bias && e->bias_type == T_I32) start += (vu)load_n(bias + column, n);
    else if (bias) shift = load_n(bias + column, n) / o.divisor;
    if (row_sums) {
        const char *zeros = operands[INTEGER_W_ZERO] + column * e->w_zero_step;
        vi given = load_bytes(e->w_zero_type, zeros, e->w_zero_step ? n : 1);
        given = e->w_zero_step ? given : (vi){0} + given[0];
        w_zero = (vu)(e->w_zero_type == T_U8 ? given - 128 : given);
    }
    const vf low = splat((e->out_type == T_I8 ? -128 : 0) - o.zero), high = low + 255.0f;
    for (int64_t r = 0; r < m; r++, sums += SUMS_ROW, out += out_row) {
        vu total = (vu)load_words(sums) + start;
        if (row_sums) total -= w_zero * (uint32_t)row_sums[r];
        vf y = plain || scales ? madd(to_floats((vi)total), scale, shift) : (vf)total;
        if (!plain && o.step) y = snap(y, splat(o.step_low), splat(o.step_low + 255)) * o.step;
        if (residual && residual_type == T_F32)
            y += load_n((const float *)(residual + r * residual_row), n);
        else if (residual) {
            vi x = load_bytes(residual_type, residual + r * residual_row, n) - o.residual_zero;
            y = madd(to_floats(x), splat(o.residual_scale), y);
        }
        if (!plain && o.ending.clamp)
            y = below(splat(o.ending.high), above(splat(o.ending.low), y));
        if (!to_bytes) store_n((float *)out, y, n);
        else
            store_bytes(out, (vi)(saturate(plain ? y : y * o.factor, low, high) + ROUNDER) + o.zero,
                        n);
    }
}

static void finish_strip(const integer_ending *e, char *const *operands, const strip *s) {
    const integer_options *o = &e->options;
    const int to_bytes = item_bytes(e->out_type) == 1;
    const int plain = operands[INTEGER_SCALE] && !operands[INTEGER_RESIDUAL] && !s->row_sums &&
                      !o->step && !o->ending.clamp;
    int64_t i = 0;
    for (; i + LANES <= s->n; i += LANES)
        if (plain && to_bytes) finish_columns(e, operands, s, i, LANES, 1, 1);
        else if (plain) finish_columns(e, operands, s, i, LANES, 0, 1);
        else if (to_bytes) finish_columns(e, operands, s, i, LANES, 1, 0);
        else finish_columns(e, operands, s, i, LANES, 0, 0);
    if (i < s->n) finish_columns(e, operands, s, i, (s->n - i) & (LANES - 1), to_bytes, 0);
}

/* Only an fp32 result has one. */
static void activate(const integer_ending *e, char *out, int64_t row, int64_t m, int64_t column,
                     int64_t n) {
    for (int64_t r = row; r < row + m && e->options.ending.activation; r++) {
        float *y = (float *)out + r * e->out_row + column;
        loops[T_F32][e->options.ending.activation](y, y, y, y, n);
    }
}
