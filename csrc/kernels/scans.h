/* Exact work that goes along an axis in order: running sums, argmax and argmin. */
#pragma once
#include "folds.h"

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
        else if (p->type == T_F64) RUNNING_SUMS(double);
        else if (p->type == T_I32) RUNNING_SUMS(uint32_t);
        else RUNNING_SUMS(uint64_t);
    }
}

static const kernel cumsum_kernel = {cumsum_prepare, cumsum_task, sizeof(cumsum_params)};

typedef struct {
    int64_t rows, length, rows_per_task;
    int opcode, type;
} search_params;

static effort search_prepare(const request *r, void *params) {
    search_params *p = params;
    const tensor *x = &r->operands[SEARCH_X];
    p->opcode = ((const search_options *)r->options)->opcode, p->type = x->type;
    p->rows = x->shape[0], p->length = x->shape[1];
    p->rows_per_task = ceil_div(GRAIN, most(p->length, 16));
    return (effort){ceil_div(p->rows, p->rows_per_task), 0, item_count(x) / GRAIN};
}

/* A row is folded a span at a time, so that only the winning span is read twice. */
enum { SEARCH_SPAN = 1024 };
#define SEARCH_ROW(item)                                                                         \
    do {                                                                                         \
        const item *x = (const item *)operands[SEARCH_X] + row * p->length;                      \
        item best = x[0], top;                                                                   \
        for (int64_t start = 0; start < p->length && best == best; start += SEARCH_SPAN) {       \
            folds[p->type][p->opcode](&top, x + start, 1, least(SEARCH_SPAN, p->length - start), \
                                      0);                                                        \
            if (top != top || (p->opcode == OP_MAXIMUM ? top > best : top < best))               \
                best = top, place = start;                                                       \
        }                                                                                        \
        for (int found = 0; !found && place + 16 < p->length; place += 16 * !found)              \
            for (int i = 0; i < 16; i++)                                                         \
                found |= (x[place + i] == best) | (x[place + i] != x[place + i]);                \
        while (place + 1 < p->length && x[place] != best && x[place] == x[place]) place++;       \
    } while (0)

static void search_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const search_params *p = params;
    int64_t end = least((task + 1) * p->rows_per_task, p->rows);
    for (int64_t row = task * p->rows_per_task; row < end; row++) {
        int64_t place = 0;
        if (p->type == T_F32) SEARCH_ROW(float);
        else if (p->type == T_F64) SEARCH_ROW(double);
        else if (p->type == T_I32) SEARCH_ROW(int32_t);
        else SEARCH_ROW(int64_t);
        ((int64_t *)operands[SEARCH_OUT])[row] = place;
    }
}

static const kernel search_kernel = {search_prepare, search_task, sizeof(search_params)};
