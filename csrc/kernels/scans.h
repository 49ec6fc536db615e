/* Exact work that goes along an axis in order: running sums, argmax, and reductions of integers. */
#pragma once
#include "integers.h"
#include "reduce.h"

enum { CUMSUM_STRIP = 1024 };

typedef struct {
    int64_t length, inner, units, units_per_task;
    int type;
} cumsum_params;

static effort cumsum_prepare(const request *r, void *params) {
    cumsum_params *p = params;
    const tensor *x = &r->operands[CUMSUM_X];
    p->type = x->type, p->length = x->shape[1], p->inner = x->shape[2];
    p->units = x->shape[0] * ceil_div(p->inner, CUMSUM_STRIP);
    p->units_per_task = ceil_div(GRAIN, p->length * least(p->inner, CUMSUM_STRIP));
    return (effort){ceil_div(p->units, p->units_per_task), 0};
}

#define RUNNING_SUMS(item)                                                                    \
    do {                                                                                      \
        item *restrict dst = (item *)operands[CUMSUM_OUT] + offset;                           \
        const item *src = (const item *)operands[CUMSUM_X] + offset;                          \
        memcpy(dst, src, width * sizeof(item));                                               \
        if (inner == 1)                                                                       \
            for (int64_t i = 1; i < length; i++) dst[i] = dst[i - 1] + src[i];                \
        else                                                                                  \
            for (int64_t row = inner; row < length * inner; row += inner)                     \
                for (int64_t i = row; i < row + width; i++) dst[i] = dst[i - inner] + src[i]; \
    } while (0)

static void cumsum_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const cumsum_params *p = params;
    int64_t length = p->length, inner = p->inner, strips = ceil_div(inner, CUMSUM_STRIP);
    int64_t end = least((task + 1) * p->units_per_task, p->units);
    for (int64_t unit = task * p->units_per_task; unit < end; unit++) {
        int64_t column = unit % strips * CUMSUM_STRIP, width = least(CUMSUM_STRIP, inner - column);
        int64_t offset = unit / strips * length * inner + column;
        if (p->type == T_F32) RUNNING_SUMS(float);
        else if (p->type == T_I32) RUNNING_SUMS(uint32_t);
        else RUNNING_SUMS(uint64_t);
    }
}

static const kernel cumsum_kernel = {cumsum_prepare, cumsum_task, sizeof(cumsum_params)};

typedef struct {
    int64_t rows, length, rows_per_task;
    int opcode, type;
    integer_source x;
} scan_params;

static effort scan_prepare(const request *r, void *params) {
    scan_params *p = params;
    const tensor *out = &r->operands[SCAN_OUT], *x = &r->operands[SCAN_X];
    p->opcode = ((const scan_options *)r->options)->opcode, p->type = out->type,
    p->x = source_of(x);
    p->rows = item_count(out), p->length = item_count(x) / p->rows;
    p->rows_per_task = ceil_div(GRAIN, most(p->length, 16));
    return (effort){ceil_div(p->rows, p->rows_per_task), 0};
}

static int64_t first_maximum(const float *row, int64_t length) {
    vf top = reduce_row(maximum, splat(-INFINITY), T_F32, (const char *)row, length);
    int64_t i = 0;
    for (; i + LANES < length; i += LANES) {
        vf x = load(row + i);
        if (any((x == top) | (x != x))) break;
    }
    while (i + 1 < length && row[i] != top[0] && row[i] == row[i]) i++;
    return i;
}

static int64_t scan_integers(const scan_params *p, const char *base, int64_t row) {
    int64_t items[INTEGER_BLOCK], place = 0;
    int64_t total = p->opcode == OP_ADD ? 0 : p->opcode == OP_MINIMUM ? INT64_MAX : INT64_MIN;
    for (int64_t start = 0; start < p->length; start += INTEGER_BLOCK) {
        int64_t n = least(INTEGER_BLOCK, p->length - start);
        read_integers(&p->x, base, row * p->length + start, n, items);
        if (p->opcode == OP_ADD)
            for (int64_t i = 0; i < n; i++) total = (uint64_t)total + items[i];
        else if (p->opcode == OP_MINIMUM)
            for (int64_t i = 0; i < n; i++) total = least(total, items[i]);
        else
            for (int64_t i = 0; i < n; i++)
                if (items[i] > total) total = items[i], place = start + i;
    }
    return p->opcode == OP_ARGMAX ? place : total;
}

static void scan_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const scan_params *p = params;
    const char *x = operands[SCAN_X];
    int64_t end = least((task + 1) * p->rows_per_task, p->rows);
    for (int64_t row = task * p->rows_per_task; row < end; row++) {
        int64_t result = p->x.type == T_F32
                             ? first_maximum((const float *)x + row * p->length, p->length)
                             : scan_integers(p, x, row);
        write_integers(p->type, operands[SCAN_OUT], row, 1, &result);
    }
}

static const kernel scan_kernel = {scan_prepare, scan_task, sizeof(scan_params)};
