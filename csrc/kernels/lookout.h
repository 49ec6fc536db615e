/* Looks through an array for items that a primitive is known to get wrong. */
#pragma once
#include "runs.h"

typedef struct {
    int64_t count;
    int type;
    lookout_options bounds;
} lookout_params;

enum { LOOKOUT_ITEMS = 4 * GRAIN };

INLINE int all_between(int type, const char *x, int64_t first, int64_t count, float low,
                       float high) {
    vi outside = {0};
    EACH_VECTOR(i, n, count, {
        vf items = load_as(type, x, first + i, n);
        outside |= first_lanes(n) & ~((items >= low) & (items <= high));
    });
    return !any(outside);
}

static effort lookout_prepare(const request *r, void *params) {
    lookout_params *p = params;
    const tensor *x = &r->operands[LOOKOUT_X];
    *p = (lookout_params){item_count(x), x->type, *(const lookout_options *)r->options};
    return (effort){ceil_div(p->count, LOOKOUT_ITEMS), 0};
}

static void lookout_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const lookout_params *p = params;
    const int64_t first = task * LOOKOUT_ITEMS, count = least(LOOKOUT_ITEMS, p->count - first);
    const char *x = operands[LOOKOUT_X];
    const float low = p->bounds.low, high = p->bounds.high;
    worker->alarmed |= p->type == T_F32 ? !all_between(T_F32, x, first, count, low, high)
                                        : !all_between(T_BF16, x, first, count, low, high);
}

static const kernel lookout_kernel = {lookout_prepare, lookout_task, sizeof(lookout_params)};
