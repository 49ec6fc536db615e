/* Sums, maxima and minima over chunks of one axis. Short chunks, reduced again by a later step,
 * keep sums accurate and give threads work whatever the shape. */
#pragma once
#include "simd.h"

typedef struct {
    int64_t length, inner, chunk, strip, units, units_per_task;
    int opcode, type;
} reduce_params;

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

INLINE void reduce_units(const reduce_params *p, vf (*combine)(vf, vf), float identity, int type,
                         char *const *operands, int64_t task) {
    int64_t chunks = ceil_div(p->length, p->chunk), strips = ceil_div(p->inner, p->strip);
    int64_t first = task * p->units_per_task, end = least(first + p->units_per_task, p->units);
    for (int64_t unit = first; unit < end; unit++) {
        int64_t row = unit / strips, column = unit % strips * p->strip;
        int64_t start = row % chunks * p->chunk, count = least(p->chunk, p->length - start);
        const char *src =
            operands[REDUCE_X] +
            ((row / chunks * p->length + start) * p->inner + column) * float_size(type);
        float *dst = (float *)operands[REDUCE_OUT] + row * p->inner + column;
        if (p->inner == 1) {
            *dst = reduce_row(combine, splat(identity), type, src, count)[0];
            continue;
        }
        int64_t width = least(p->strip, p->inner - column);
        vf acc[ceil_div(width, LANES)];
        for (int64_t i = 0; i < ceil_div(width, LANES); i++) acc[i] = splat(identity);
        for (int64_t r = 0; r < count; r++)
            EACH_VECTOR(i, n, width,
                        acc[i / LANES] =
                            combine(acc[i / LANES], load_as(type, src, r * p->inner + i, n)));
        memcpy(dst, acc, 4 * width);
    }
}

INLINE void reduce_typed(const reduce_params *p, int type, char *const *operands, int64_t task) {
    if (p->opcode == OP_ADD) reduce_units(p, add, 0, type, operands, task);
    else if (p->opcode == OP_MAXIMUM) reduce_units(p, maximum, -INFINITY, type, operands, task);
    else reduce_units(p, minimum, INFINITY, type, operands, task);
}

static effort reduce_prepare(const request *r, void *params) {
    reduce_params *p = params;
    const reduce_options *options = r->options;
    const tensor *x = &r->operands[REDUCE_X];
    p->opcode = options->opcode, p->type = x->type;
    p->length = x->shape[1], p->inner = x->shape[2];
    p->chunk = least(p->length, options->chunk), p->strip = least(p->inner, 1024);
    p->units = x->shape[0] * ceil_div(p->length, p->chunk) * ceil_div(p->inner, p->strip);
    p->units_per_task = ceil_div(2 * GRAIN, most(p->chunk * p->strip, 32));
    return (effort){ceil_div(p->units, p->units_per_task), 0};
}

static void reduce_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const reduce_params *p = params;
    if (p->type == T_F32) reduce_typed(p, T_F32, operands, task);
    else reduce_typed(p, T_BF16, operands, task);
}

static const kernel reduce_kernel = {reduce_prepare, reduce_task, sizeof(reduce_params)};
