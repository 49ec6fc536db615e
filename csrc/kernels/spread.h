/* Spreads a dense fp32 vector over the range of a byte: one kernel finds the extremes of each part,
 * and the next rounds by them. */
#pragma once
#include "bytes.h"

typedef struct {
    int64_t count, each, parts;
} spread_params;

/* Both kernels have x as their second operand, and so cut it alike. */
static effort spread_prepare(const request *r, void *params) {
    spread_params *p = params;
    p->count = r->operands[SPREAD_X].shape[0];
    p->each = even(p->count, most(GRAIN, ceil_div(p->count, MOST_PARTS)), 64);
    return (effort){p->parts = ceil_div(p->count, p->each), 0};
}
_Static_assert((int)EXTREMES_X == SPREAD_X, "they are prepared alike");

static void extremes_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const spread_params *p = params;
    const float *x = (const float *)operands[EXTREMES_X] + task * p->each;
    const int64_t count = least(p->each, p->count - task * p->each);
    vf low[2] = {{0}}, high[2] = {{0}};
    vi invalid = {0};
    for (int64_t i = 0; i < count; i += 2 * LANES) {
        vf a = load_n(x + i, count - i),
           b = i + LANES < count ? load_n(x + i + LANES, count - i - LANES) : a;
        low[0] = below(low[0], a), low[1] = below(low[1], b);
        high[0] = above(high[0], a), high[1] = above(high[1], b);
        invalid |= (a != a) | (b != b);
    }
    float *out = (float *)operands[EXTREMES_OUT] + 2 * task;
    out[0] = fold(below, below(low[0], low[1]))[0];
    out[1] = any(invalid) ? NAN : fold(above, above(high[0], high[1]))[0];
}

static void spread_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const spread_params *p = params;
    const float *extremes = (const float *)operands[SPREAD_EXTREMES];
    vf lowest = {0}, highest = {0};
    for (int64_t i = 0; i < p->parts; i++) {
        lowest = minimum(lowest, splat(extremes[2 * i]));
        highest = maximum(highest, splat(extremes[2 * i + 1]));
    }
    const vf scale = pick(lowest == highest, splat(1), (highest - lowest) / 255.0f);
    const int zero = snap(-lowest / scale, splat(0), splat(255))[0];
    if (!task) *(float *)operands[SPREAD_SCALE] = scale[0], *operands[SPREAD_ZERO] = zero;
    const int64_t first = task * p->each, count = least(p->each, p->count - first);
    const float *x = (const float *)operands[SPREAD_X] + first;
    char *out = operands[SPREAD_OUT] + first;
    int64_t i = 0;
    vf steps[4];
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        UNROLLED (v, 4) steps[v] = load(x + i + v * LANES) / scale;
        store_rounded(T_U8, out + i, steps, zero, 4, LANES);
    }
    for (; i < count; i += LANES) {
        steps[0] = load_n(x + i, count - i) / scale;
        store_rounded(T_U8, out + i, steps, zero, 1, count - i);
    }
}

static const kernel extremes_kernel = {spread_prepare, extremes_task, sizeof(spread_params)};
static const kernel spread_kernel = {spread_prepare, spread_task, sizeof(spread_params)};
