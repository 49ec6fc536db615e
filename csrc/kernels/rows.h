/* Softmax and normalisation, a row at a time. A 16-bit row is worked on in fp32 scratch. */
#pragma once
#include "functions.h"
#include "runs.h"

typedef struct {
    int64_t rows, length, rows_per_task;
    int in_type, out_type;
    const void *options;
} row_params;

/* Sums `term`, a vector for items [i, i + n), in fp32 over short spans and in fp64 across them. */
#define SUM_ROW(total, count, term)                                                     \
    double total = 0;                                                                   \
    for (int64_t span = 0; span < (count); span += 1024) {                              \
        vf even = {0}, odd = {0};                                                       \
        EACH_VECTOR(at, n, least(1024, (count) - span), {                               \
            int64_t i = span + at;                                                      \
            vf next = even + (n < LANES ? pick(first_lanes(n), term, splat(0)) : term); \
            even = odd, odd = next;                                                     \
        });                                                                             \
        total += fold(add, even + odd)[0];                                              \
    }

INLINE vf stored(float *dst, vf x, int64_t n) {
    store_n(dst, x, n);
    return x;
}

INLINE double store_powers(vf (*power)(vf), float *dst, const float *src, vf top, int64_t count) {
    SUM_ROW(total, count, stored(dst + i, power(load_n(src + i, n) - top), n))
    return total;
}

/* The maximum may drop a NaN, since the sum will not. */
static void softmax_row(const row_params *p, float *dst, const float *src, char *const *operands) {
    const softmax_options *options = p->options;
    vf top = reduce_row(above, splat(-INFINITY), T_F32, (const char *)src, p->length);
    if (options->log) {
        SUM_ROW(total, p->length, exp_negative(load_n(src + i, n) - top))
        float shift = (float)log(total);
        EACH_VECTOR(i, n, p->length, store_n(dst + i, load_n(src + i, n) - top - shift, n));
    } else {
        /* One pass for the least item is quicker than a test of each vector. */
        vf low = reduce_row(below, splat(INFINITY), T_F32, (const char *)src, p->length);
        float scale = (float)(1 / (low[0] - top[0] > LEAST_NORMAL_POWER
                                       ? store_powers(exp_negative, dst, src, top, p->length)
                                       : store_powers(exp_gradual, dst, src, top, p->length)));
        if (options->zero_nan && scale != scale) fill(dst, 0, p->length);
        else EACH_VECTOR(i, n, p->length, store_n(dst + i, load_n(dst + i, n) * scale, n));
    }
}

INLINE vf square(vf x) { return x * x; }

/* As SUM_ROW, but finite if the terms are: should a span overflow, it sums them scaled down. */
#define SUM_ROW_WIDE(total, count, term)          \
    SUM_ROW(total, count, term)                   \
    if (!isfinite(total)) {                       \
        SUM_ROW(scaled, count, 0x1p-11f * (term)) \
        total = scaled * 0x1p11;                  \
    }

/* A mean that is large beside the spread is corrected by the mean of what rounding it left. */
static void norm_row(const row_params *p, float *dst, const float *src, char *const *operands) {
    const norm_options *options = p->options;
    const float *weight = (float *)operands[NORM_WEIGHT], *bias = (float *)operands[NORM_BIAS];
    int64_t count = p->length;
    float mean = 0, rest = 0;
    if (options->center) {
        SUM_ROW_WIDE(total, count, load_n(src + i, n))
        mean = (float)(total / count);
    }
    SUM_ROW_WIDE(squares, count, square(load_n(src + i, n) - mean))
    if (squares < 16.0 * mean * mean * count) {
        SUM_ROW(left, count, load_n(src + i, n) - mean)
        rest = (float)(left / count);
        SUM_ROW_WIDE(again, count, square(load_n(src + i, n) - mean - rest))
        squares = again;
    }
    float scale = 1 / sqrtf((float)(squares / count) + options->eps);
    EACH_VECTOR(i, n, count, {
        vf y = (load_n(src + i, n) - mean - rest) * scale;
        if (weight) y *= load_n(weight + i, n);
        if (bias) y += load_n(bias + i, n);
        store_n(dst + i, y, n);
    });
}

_Static_assert((int)SOFTMAX_OUT == NORM_OUT && (int)SOFTMAX_X == NORM_X, "they share a loop");

static effort rows_prepare(const request *r, void *params) {
    const tensor *x = &r->operands[NORM_X], *out = &r->operands[NORM_OUT];
    int64_t rows = x->shape[0], length = x->shape[1], each = ceil_div(GRAIN / 2, most(length, 32));
    *(row_params *)params = (row_params){rows, length, each, x->type, out->type, r->options};
    return (effort){ceil_div(rows, each), out->type == T_F32 ? 0 : 4 * length,
                    ceil_div(rows, each)};
}

INLINE void each_row(void (*compute)(const row_params *, float *, const float *, char *const *),
                     const row_params *p, char *const *operands, int64_t task, float *scratch) {
    int64_t end = least((task + 1) * p->rows_per_task, p->rows);
    for (int64_t row = task * p->rows_per_task; row < end; row++) {
        int64_t at = row * p->length;
        float *dst = p->out_type == T_F32 ? (float *)operands[NORM_OUT] + at : scratch;
        if (p->in_type != T_F32) read_run(p->in_type, dst, operands[NORM_X], at, p->length);
        compute(p, dst, p->in_type == T_F32 ? (const float *)operands[NORM_X] + at : dst, operands);
        if (p->out_type != T_F32) write_run(p->out_type, operands[NORM_OUT], at, dst, p->length);
    }
}

static void softmax_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    each_row(softmax_row, params, operands, task, (float *)worker->scratch);
}

static void norm_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    each_row(norm_row, params, operands, task, (float *)worker->scratch);
}

static const kernel softmax_kernel = {rows_prepare, softmax_task, sizeof(row_params)};
static const kernel norm_kernel = {rows_prepare, norm_task, sizeof(row_params)};
