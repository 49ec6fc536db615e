/* Cross products of dense 3-vectors, each product and difference rounded as in NumPy. */
#pragma once
#include "simd.h"

#define CROSS(real)                                                                         \
    static void cross_##real(real *restrict c, const real *a, const real *b, int64_t count) { \
        for (int64_t i = 0; i < 3 * count; i += 3) {                                        \
            c[i] = a[i + 1] * b[i + 2] - a[i + 2] * b[i + 1];                               \
            c[i + 1] = a[i + 2] * b[i] - a[i] * b[i + 2];                                   \
            c[i + 2] = a[i] * b[i + 1] - a[i + 1] * b[i];                                   \
        }                                                                                   \
    }
CROSS(float)
CROSS(double)

static void cross_task(const void *params, char *const *operands, int64_t task, char *scratch) {
    (void)scratch;
    const row_params *p = params;
    int64_t first = task * p->rows_per_task, count = least(p->rows_per_task, p->rows - first);
    int64_t at = 3 * first * (p->in_type == T_F64 ? 8 : 4);
    void *c = operands[0] + at, *a = operands[1] + at, *b = operands[2] + at;
    if (p->in_type == T_F64) cross_double(c, a, b, count);
    else cross_float(c, a, b, count);
}
