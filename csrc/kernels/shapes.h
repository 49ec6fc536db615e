/* Arithmetic on shapes and strides, for preparing kernels and finding their items. */
#pragma once
#include "kernel.h"

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/* The size of equal blocks, of about `limit` at most, that cover `size`: the last is no sliver. */
static inline int64_t even(int64_t size, int64_t limit, int64_t multiple) {
    return round_up(ceil_div(size, ceil_div(size, limit)), multiple);
}

/* Axes count from the end: 1 is the last. */
static inline int64_t extent(const tensor *t, int axis) { return t->shape[t->ndim - axis]; }
static inline int64_t pitch(const tensor *t, int axis) {
    return t->ndim < axis ? 0 : t->stride[t->ndim - axis];
}

/* Maps an index in C order to an offset. */
typedef struct {
    int64_t ndim, shape[MAX_DIMS], stride[MAX_DIMS];
} walk;

static inline __attribute__((always_inline)) int64_t walk_offset(const walk *w, int64_t index) {
    int64_t offset = 0;
    for (int64_t d = w->ndim - 1; d > 0; d--) {
        offset += index % w->shape[d] * w->stride[d];
        index /= w->shape[d];
    }
    return offset + index * w->stride[0];
}

static inline int64_t walk_length(const walk *w) {
    int64_t length = 1;
    for (int64_t d = 0; d < w->ndim; d++) length *= w->shape[d];
    return length;
}

/* Walks over all but the last `inner` axes of `count` tensors of one shape. Unit axes are dropped,
 * and neighbours merged where every tensor's strides allow. At least one axis is left. */
static void walk_together(const tensor *tensors, int count, int inner, walk *walks) {
    int64_t n = 0;
    for (int d = 0; d < tensors->ndim - inner; d++) {
        int64_t size = tensors->shape[d], merges = n > 0;
        if (size == 1) continue;
        for (int i = 0; i < count; i++)
            merges = merges && walks[i].stride[n - 1] == tensors[i].stride[d] * size;
        n += !merges;
        for (int i = 0; i < count; i++) {
            walks[i].shape[n - 1] = merges ? walks[i].shape[n - 1] * size : size;
            walks[i].stride[n - 1] = tensors[i].stride[d];
        }
    }
    for (int i = 0; i < count; i++) {
        walks[i].ndim = most(n, 1);
        if (!n) walks[i].shape[0] = walks[i].stride[0] = 1;
    }
}

static inline walk walk_of(const tensor *t, int inner) {
    walk w;
    walk_together(t, 1, inner, &w);
    return w;
}

static inline int is_flat(const walk *w) { return w->ndim == 1 && w->stride[0] == 1; }

/* Over the axes from `first` on. */
static inline walk walk_from(const tensor *t, int first) {
    tensor rest = {.ndim = t->ndim - first};
    for (int d = 0; d < rest.ndim; d++)
        rest.shape[d] = t->shape[first + d], rest.stride[d] = t->stride[first + d];
    return walk_of(&rest, 0);
}

static inline int64_t item_count(const tensor *t) {
    int64_t count = 1;
    for (int d = 0; d < t->ndim; d++) count *= t->shape[d];
    return count;
}
