/* How the register machine walks its operands: in tiles of rows and columns that fit a register. */
#pragma once
#include <stdlib.h>

#include "shapes.h"

enum { LONG_ROW = 64, FEW_ITEMS = 64 };

/* Distances are in bytes. `step` goes from tile to tile, along each of the tiling's axes. */
typedef struct {
    int itemsize, type;
    int in_place; /* a tile's items lie as they would in a register */
    int64_t row, col, step[MAX_DIMS];
} tiled_operand;

/* The axes that a reduction keeps come first. A register's rows are `pitch` items apart. */
typedef struct {
    int ndim, row_axis, col_axis; /* those two are -1 where one tile is enough */
    int64_t rows, cols, last_rows, last_cols, pitch, units, depth; /* `depth` tiles make a unit */
    int64_t count[MAX_DIMS];
} tiling;

static int lies_in_rows(const walk *w, int row, int64_t pitch) {
    return w->stride[w->ndim - 1] == 1 && w->stride[row] == pitch;
}

/* Shifted views of one array, as in a stencil, are read in place with the gaps between their rows.
 * What is computed in the gaps is dropped. Returns 0 if a tile had better have only one row. */
static int64_t choose_pitch(const walk *walks, int count, int row) {
    int last = walks->ndim - 1, best = 0;
    int64_t cols = walks->shape[last], pitch = cols;
    for (int i = 1; i < count; i++) {
        int64_t own = walks[i].stride[row];
        int votes = 0;
        for (int j = 1; j < count && own >= cols && own <= cols + cols / 4; j++)
            votes += lies_in_rows(&walks[j], row, own);
        if (votes > best) best = votes, pitch = own;
    }
    for (int i = 1; i < count && cols >= LONG_ROW; i++)
        if (walks[i].stride[row] && walks[i].stride[last] == 1 && walks[i].stride[row] != pitch)
            return 0;
    return pitch;
}

/* The axis before the last, unless the two are so short that a tile would be nearly empty. */
static int choose_rows(const walk *w) {
    int last = w->ndim - 1, row = last - 1;
    for (int d = row - 1; d >= 0 && w->shape[row] * w->shape[last] < FEW_ITEMS; d--)
        if (w->shape[d] > w->shape[row]) row = d;
    return row;
}

/* A register has `room` for so many items. */
static void cut_into_tiles(const request *r, int64_t room, tiling *t, tiled_operand *operands) {
    walk walks[MAX_OPERANDS];
    walk_together(r->operands, r->operand_count, 0, walks);
    const int last = walks->ndim - 1, row = choose_rows(walks);
    const int64_t *shape = walks->shape;
    int64_t pitch = row < 0 ? 0 : choose_pitch(walks, r->operand_count, row);
    t->rows = pitch ? most(1, least(shape[row], room / pitch)) : 1;
    t->cols = least(shape[last], room), t->pitch = t->rows > 1 ? pitch : t->cols;
    t->last_rows = row < 0 ? 1 : (shape[row] - 1) % t->rows + 1;
    t->last_cols = (shape[last] - 1) % t->cols + 1;
    t->units = t->depth = 1, t->row_axis = t->col_axis = -1;
    for (int reduced = 0; reduced < 2; reduced++)
        for (int d = 0; d <= last; d++) {
            int64_t span = d == last ? t->cols : d == row ? t->rows : 1;
            if (shape[d] == span || (walks[MAP_OUT].stride[d] == 0) != reduced) continue;
            if (d == last) t->col_axis = t->ndim;
            if (d == row) t->row_axis = t->ndim;
            for (int i = 0; i < r->operand_count; i++)
                operands[i].step[t->ndim] = walks[i].stride[d] * span * r->operands[i].itemsize;
            *(reduced ? &t->depth : &t->units) *= t->count[t->ndim++] = ceil_div(shape[d], span);
        }
    for (int i = 0; i < r->operand_count; i++) {
        tiled_operand *o = &operands[i];
        o->itemsize = r->operands[i].itemsize, o->type = r->operands[i].type;
        o->col = walks[i].stride[last] * o->itemsize;
        o->row = t->rows > 1 ? walks[i].stride[row] * o->itemsize : 0;
        o->in_place = o->col == o->itemsize && (t->rows == 1 || o->row == t->pitch * o->itemsize);
    }
    operands[MAP_OUT].in_place &= t->pitch == t->cols;
}

/* The place of a tile: its index along each axis, and where each operand's first item is. */
typedef struct {
    int64_t index[MAX_DIMS];
    char *at[MAX_OPERANDS];
} cursor;

static inline void seek(cursor *c, const tiling *t, const tiled_operand *operands, int count,
                        char *const *bases, int64_t number) {
    for (int i = 0; i < count; i++) c->at[i] = bases[i];
    for (int d = t->ndim - 1; d >= 0; number /= t->count[d--]) {
        c->index[d] = number % t->count[d];
        for (int i = 0; i < count; i++) c->at[i] += c->index[d] * operands[i].step[d];
    }
}

static inline void next_tile(cursor *c, const tiling *t, const tiled_operand *operands, int count) {
    for (int d = t->ndim - 1; d >= 0; d--) {
        int64_t by = c->index[d] + 1 < t->count[d] ? 1 : -c->index[d];
        for (int i = 0; i < count; i++) c->at[i] += by * operands[i].step[d];
        if ((c->index[d] += by)) return;
    }
}

static inline int64_t tile_rows(const cursor *c, const tiling *t) {
    int d = t->row_axis;
    return d >= 0 && c->index[d] + 1 == t->count[d] ? t->last_rows : t->rows;
}

static inline int64_t tile_cols(const cursor *c, const tiling *t) {
    int d = t->col_axis;
    return d >= 0 && c->index[d] + 1 == t->count[d] ? t->last_cols : t->cols;
}
