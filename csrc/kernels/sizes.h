/* Sizes and ranges as values, for the steps that compute with them. */
#pragma once
#include <string.h>

#include "shapes.h"

typedef struct {
    const int64_t *sizes;
    int count;
} sizes_params;

static effort sizes_prepare(const request *r, void *params) {
    *(sizes_params *)params = (sizes_params){r->sizes, r->size_count};
    return (effort){1, 0};
}

static void sizes_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const sizes_params *p = params;
    memcpy(operands[SIZES_OUT], p->sizes, sizeof(int64_t) * p->count);
}

static const kernel sizes_kernel = {sizes_prepare, sizes_task, sizeof(sizes_params)};

static effort arange_prepare(const request *r, void *params) {
    int64_t *length = params;
    *length = r->operands[ARANGE_OUT].shape[0];
    return (effort){ceil_div(*length, GRAIN), 0};
}

static void arange_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    int64_t *out = (int64_t *)operands[ARANGE_OUT],
            end = least((task + 1) * GRAIN, *(const int64_t *)params);
    for (int64_t i = task * GRAIN; i < end; i++) out[i] = i;
}

static const kernel arange_kernel = {arange_prepare, arange_task, sizeof(int64_t)};
