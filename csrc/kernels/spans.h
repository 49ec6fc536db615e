/* Rounds rows to bytes a few items at a time, for a product with coded weights. */
#pragma once
#include "bytes.h"
#include "runs.h"

typedef struct {
    int64_t m, k, x_row, out_row, rows_per_task;
    int type;
    coding coding;
} spans_params;

static effort spans_prepare(const request *r, void *params) {
    spans_params *p = params;
    const tensor *x = &r->operands[SPANS_X];
    *p = (spans_params){extent(x, 2),
                        extent(x, 1),
                        pitch(x, 2),
                        pitch(&r->operands[SPANS_OUT], 2),
                        ceil_div(GRAIN / 2, extent(x, 1)),
                        x->type,
                        *(const coding *)r->options};
    return (effort){ceil_div(p->m, p->rows_per_task), 0};
}

/* The bytes of a word that are in even places, and then those in odd ones. */
INLINE uint64_t unzipped(uint64_t x) {
    uint64_t swap = (x ^ x >> 8) & 0x0000ff000000ff00;
    x ^= swap | swap << 8, swap = (x ^ x >> 16) & 0x00000000ffff0000;
    return x ^ (swap | swap << 16);
}

INLINE void round_span(const float *x, float *out, const int span, int bits) {
    vf largest = {0}, sum = {0};
    uint64_t octets[MOST_SPAN / 8];
    EACH_VECTOR(i, n, span, largest = maximum(largest, magnitude(load_n(x + i, n))));
    largest = fold(maximum, largest);
    const vf factor = pick(largest == 0, largest, 127.0f / largest);
    EACH_VECTOR(i, n, span, {
        vf steps = saturate(load_n(x + i, n) * factor, splat(-127), splat(127)) + ROUNDER;
        store_bytes((char *)octets + i, (vi)steps, n), sum += steps - ROUNDER;
    });
    for (int i = 0; i < span / 8; i++) {
        const uint64_t octet = bits == 4 ? unzipped(octets[i]) : octets[i];
        memcpy(out + 2 * i, &octet, 8);
    }
    out[span / 4] = largest[0] / 127, out[span / 4 + 1] = fold(add, sum)[0];
}

static void spans_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const spans_params *p = params;
    const int span = p->coding.span;
    for (int64_t r = task * p->rows_per_task; r < least((task + 1) * p->rows_per_task, p->m); r++) {
        float *out = (float *)operands[SPANS_OUT] + r * p->out_row;
        for (int64_t k = 0; k < p->k; k += span, out += span / 4 + 2) {
            const float *x = (const float *)operands[SPANS_X] + r * p->x_row + k;
            float wide[MOST_SPAN];
            if (p->type != T_F32 || k + span > p->k) {
                x = memset(wide, 0, sizeof wide);
                read_run(p->type, wide, operands[SPANS_X], r * p->x_row + k, least(span, p->k - k));
            }
            if (span == MOST_SPAN) round_span(x, out, MOST_SPAN, p->coding.bits);
            else round_span(x, out, span, p->coding.bits);
        }
    }
}

static const kernel spans_kernel = {spans_prepare, spans_task, sizeof(spans_params)};
