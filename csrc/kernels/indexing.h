/* Reading and writing by arrays of indices. Each index is checked before it is used. */
#pragma once
#include "map.h"

enum { INTEGER_BLOCK = 256 };

/* A tensor of any integer type, to be read in C order and a block at a time. */
typedef struct {
    int type;
    int64_t itemsize;
    walk walk;
} integer_source;

static integer_source source_of(const tensor *t) {
    return (integer_source){t->type, t->itemsize, walk_of(t, 0)};
}

static void read_integers(const integer_source *in, const char *base, int64_t start, int64_t count,
                          int64_t *dst) {
    int64_t last = in->walk.ndim - 1, run = in->walk.shape[last], packed[INTEGER_BLOCK];
    int64_t size = in->itemsize, step = in->walk.stride[last] * size;
    for (int64_t n; count; start += n, dst += n, count -= n) {
        const char *src = base + walk_offset(&in->walk, start) * size;
        n = least(run - start % run, count);
        if (step != size) move((char *)packed, 0, size, src, 0, step, 1, n, size);
        src = step == size ? src : (const char *)packed;
        casts[in->type][T_I64](dst, src, src, src, n);
    }
}

/* Reads indices, counting negative ones from the end. Returns whether all are in range. */
static int read_indices(const integer_source *in, const char *base, int64_t start, int64_t count,
                        int64_t length, int64_t *places, worker *worker) {
    read_integers(in, base, start, count, places);
    for (int64_t i = 0; i < count; i++) {
        if (places[i] < -length || places[i] >= length) {
            if (!worker->faulted)
                worker->faulted = 1, worker->index = places[i], worker->length = length;
            return 0;
        }
        places[i] += places[i] < 0 ? length : 0;
    }
    return 1;
}

/* A row is what one index picks from one item of the outer axes. */
typedef struct {
    int64_t itemsize, length, stride, count, width, rows, rows_per_task;
    walk outer, inner;
    integer_source indices;
} take_params;

static effort take_prepare(const request *r, void *params) {
    take_params *p = params;
    const tensor *x = &r->operands[TAKE_X];
    int axis = ((const take_options *)r->options)->axis;
    p->itemsize = x->itemsize, p->length = x->shape[axis], p->stride = x->stride[axis];
    p->outer = walk_of(x, x->ndim - axis), p->inner = walk_from(x, axis + 1);
    p->indices = source_of(&r->operands[TAKE_INDICES]);
    p->count = walk_length(&p->indices.walk), p->width = walk_length(&p->inner);
    p->rows = walk_length(&p->outer) * p->count, p->rows_per_task = ceil_div(GRAIN, p->width);
    return (effort){ceil_div(p->rows, p->rows_per_task), 0};
}

/* Copies each row as `pieces` pieces of `size` bytes. */
INLINE void take_rows(const take_params *p, char *dst, const char *src, const int64_t *places,
                      int64_t count, int64_t pieces, int64_t size) {
    const int64_t itemsize = p->itemsize, stride = p->stride * itemsize;
    if (pieces == 1)
        for (int64_t i = 0; i < count; i++) memcpy(dst + i * size, src + places[i] * stride, size);
    else
        for (int64_t i = 0; i < count; i++)
            for (int64_t j = 0; j < pieces; j++, dst += size)
                memcpy(dst, src + places[i] * stride + walk_offset(&p->inner, j) * itemsize, size);
}

static void take_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const take_params *p = params;
    int64_t places[INTEGER_BLOCK], end = least((task + 1) * p->rows_per_task, p->rows);
    int64_t pieces = is_flat(&p->inner) ? 1 : p->width, size = p->width / pieces * p->itemsize;
    for (int64_t row = task * p->rows_per_task, n; row < end; row += n) {
        int64_t at = row % p->count;
        n = least(INTEGER_BLOCK, least(p->count - at, end - row));
        if (!read_indices(&p->indices, operands[TAKE_INDICES], at, n, p->length, places, worker))
            return;
        char *dst = operands[TAKE_OUT] + row * p->width * p->itemsize;
        const char *src = operands[TAKE_X] + walk_offset(&p->outer, row / p->count) * p->itemsize;
        switch (size) {
            case 1: take_rows(p, dst, src, places, n, pieces, 1); break;
            case 2: take_rows(p, dst, src, places, n, pieces, 2); break;
            case 4: take_rows(p, dst, src, places, n, pieces, 4); break;
            case 8: take_rows(p, dst, src, places, n, pieces, 8); break;
            default: take_rows(p, dst, src, places, n, pieces, size);
        }
    }
}

static const kernel take_kernel = {take_prepare, take_task, sizeof(take_params)};

typedef struct {
    int64_t size;
    int axes;
    const int64_t *lengths;
    integer_source indices[];
} flat_index_params;

static effort flat_index_prepare(const request *r, void *params) {
    flat_index_params *p = params;
    p->size = item_count(&r->operands[FLAT_INDEX_OUT]), p->axes = r->size_count,
    p->lengths = r->sizes;
    for (int d = 0; d < p->axes; d++)
        p->indices[d] = source_of(&r->operands[FLAT_INDEX_INDICES + d]);
    return (effort){ceil_div(p->size, GRAIN), 0};
}

static void flat_index_task(const void *params, char *const *operands, int64_t task,
                            worker *worker) {
    const flat_index_params *p = params;
    int64_t places[INTEGER_BLOCK], end = least((task + 1) * GRAIN, p->size);
    for (int64_t start = task * GRAIN; start < end; start += INTEGER_BLOCK) {
        int64_t n = least(INTEGER_BLOCK, end - start),
                *flat = (int64_t *)operands[FLAT_INDEX_OUT] + start;
        for (int d = 0; d < p->axes; d++) {
            const char *base = operands[FLAT_INDEX_INDICES + d];
            if (!read_indices(&p->indices[d], base, start, n, p->lengths[d], places, worker))
                return;
            for (int64_t i = 0; i < n; i++) flat[i] = (d ? flat[i] * p->lengths[d] : 0) + places[i];
        }
    }
}

static const kernel flat_index_kernel = {flat_index_prepare, flat_index_task,
                                         sizeof(flat_index_params), sizeof(integer_source)};

/* Indices may repeat, so tasks share out the columns, and each takes every index in order. */
typedef struct {
    int64_t itemsize, length, count, width, strip;
    int opcode, type;
    integer_source indices;
} scatter_params;

static effort scatter_prepare(const request *r, void *params) {
    scatter_params *p = params;
    const tensor *out = &r->operands[SCATTER_OUT];
    p->opcode = ((const scatter_options *)r->options)->opcode, p->type = out->type;
    p->itemsize = out->itemsize, p->length = out->shape[0], p->width = out->shape[1];
    p->indices = source_of(&r->operands[SCATTER_INDICES]), p->count = walk_length(&p->indices.walk);
    p->strip = most(1024, GRAIN / p->count);
    return (effort){ceil_div(p->width, p->strip), 0};
}

static void scatter_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const scatter_params *p = params;
    int64_t places[INTEGER_BLOCK], column = task * p->strip,
                                   width = least(p->strip, p->width - column);
    for (int64_t start = 0; start < p->count; start += INTEGER_BLOCK) {
        int64_t n = least(INTEGER_BLOCK, p->count - start);
        if (!read_indices(&p->indices, operands[SCATTER_INDICES], start, n, p->length, places,
                          worker))
            return;
        for (int64_t i = 0; i < n; i++) {
            char *dst = operands[SCATTER_OUT] + (places[i] * p->width + column) * p->itemsize;
            const char *src =
                operands[SCATTER_UPDATES] + ((start + i) * p->width + column) * p->itemsize;
            if (p->opcode == OP_NONE) memcpy(dst, src, width * p->itemsize);
            else loops[p->type][p->opcode](dst, dst, src, src, width);
        }
    }
}

static const kernel scatter_kernel = {scatter_prepare, scatter_task, sizeof(scatter_params)};
