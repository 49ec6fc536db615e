/* Sums, maxima and minima over chunks of one axis. Short chunks, reduced again by a later step,
 * keep sums accurate and give threads work whatever the shape. */
#pragma once
#include "simd.h"

INLINE vf reduce_row(vf (*combine)(vf, vf), vf identity, int type, const char *src, int64_t count) {
    vf acc[4] = {identity, identity, identity, identity};
    int64_t done = 0;
    for (; done + 4 * LANES <= count; done += 4 * LANES)
        UNROLL for (int j = 0; j < 4; j++)
            acc[j] = combine(acc[j], load_as(type, src, done + j * LANES, LANES));
    EACH_VECTOR(i, n, count - done, acc[0] = combine(acc[0],
                pick(first_lanes(n), load_as(type, src, done + i, n), identity)));
    return fold(combine, combine(combine(acc[0], acc[1]), combine(acc[2], acc[3])));
}

INLINE void reduce_units(const reduce_params *p, vf (*combine)(vf, vf), float identity, int type,
                         char *const *operands, int64_t task) {
    int64_t chunks = ceil_div(p->length, p->chunk), strips = ceil_div(p->inner, p->strip);
    int64_t first = task * p->units_per_task, end = least(first + p->units_per_task, p->units);
    for (int64_t unit = first; unit < end; unit++) {
        int64_t row = unit / strips, column = unit % strips * p->strip;
        int64_t start = row % chunks * p->chunk, count = least(p->chunk, p->length - start);
        const char *src = operands[1] +
                          ((row / chunks * p->length + start) * p->inner + column) * float_size(type);
        float *dst = (float *)operands[0] + row * p->inner + column;
        if (p->inner == 1) {
            *dst = reduce_row(combine, splat(identity), type, src, count)[0];
            continue;
        }
        int64_t width = least(p->strip, p->inner - column);
        vf acc[ceil_div(width, LANES)];
        for (int64_t i = 0; i < ceil_div(width, LANES); i++) acc[i] = splat(identity);
        for (int64_t r = 0; r < count; r++)
            EACH_VECTOR(i, n, width, acc[i / LANES] = combine(acc[i / LANES],
                        load_as(type, src, r * p->inner + i, n)));
        memcpy(dst, acc, 4 * width);
    }
}

INLINE void reduce_typed(const reduce_params *p, int type, char *const *operands, int64_t task) {
    if (p->opcode == OP_ADD) reduce_units(p, add, 0, type, operands, task);
    else if (p->opcode == OP_MAXIMUM) reduce_units(p, maximum, -INFINITY, type, operands, task);
    else reduce_units(p, minimum, INFINITY, type, operands, task);
}

static void reduce_task(const void *params, char *const *operands, int64_t task, char *scratch) {
    (void)scratch;
    const reduce_params *p = params;
    if (p->type == T_F32) reduce_typed(p, T_F32, operands, task);
    else reduce_typed(p, T_BF16, operands, task);
}
