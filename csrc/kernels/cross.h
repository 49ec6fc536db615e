/* Cross products of dense 3-vectors, each product and difference rounded as in NumPy. */
#pragma once
#include "simd.h"

#define CROSS(real)                                                                           \
    static void cross_##real(real *restrict c, const real *a, const real *b, int64_t count) { \
        for (int64_t i = 0; i < 3 * count; i += 3) {                                          \
            c[i] = a[i + 1] * b[i + 2] - a[i + 2] * b[i + 1];                                 \
            c[i + 1] = a[i + 2] * b[i] - a[i] * b[i + 2];                                     \
            c[i + 2] = a[i] * b[i + 1] - a[i + 1] * b[i];                                     \
        }                                                                                     \
    }
CROSS(float)
CROSS(double)

enum { CROSS_ROWS = GRAIN / 2 };
typedef struct {
    int64_t rows, itemsize;
} cross_params;

static effort cross_prepare(const request *r, void *params) {
    const tensor *out = &r->operands[CROSS_OUT];
    *(cross_params *)params = (cross_params){out->shape[0], out->itemsize};
    return (effort){ceil_div(out->shape[0], CROSS_ROWS), 0};
}

static void cross_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const cross_params *p = params;
    int64_t first = task * CROSS_ROWS, count = least(CROSS_ROWS, p->rows - first);
    int64_t at = 3 * first * p->itemsize;
    void *c = operands[CROSS_OUT] + at, *a = operands[CROSS_A] + at, *b = operands[CROSS_B] + at;
    if (p->itemsize == sizeof(double)) cross_double(c, a, b, count);
    else cross_float(c, a, b, count);
}

static const kernel cross_kernel = {cross_prepare, cross_task, sizeof(cross_params)};
