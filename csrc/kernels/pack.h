/* Lays a matrix out as panels of 16 columns, which is how a product reads it. */
#pragma once
#include "copy.h"

typedef struct {
    int64_t k, n, row, col, block_n;
    int type;
    walk batch;
} pack_params;

INLINE void copy_panel(char *dst, const char *src, int64_t k, int64_t cols, int64_t row,
                       int64_t col, const int size) {
    if (col == 1 && cols == PANEL)
        for (int64_t r = 0; r < k; r++)
            memcpy(dst + r * PANEL * size, src + r * row * size, PANEL * size);
    else if (row == 1) transpose_tile(dst, PANEL * size, src, col * size, k, cols, size);
    else copy_items(dst, PANEL * size, size, src, row * size, col * size, k, cols, size);
}

/* Packs k rows of up to PANEL columns, padding with zeros. */
static void pack_panel(int type, char *dst, const char *src, int64_t k, int64_t cols, int64_t row,
                       int64_t col) {
    if (cols < PANEL) memset(dst, 0, k * PANEL * float_size(type));
    if (type == T_F32) copy_panel(dst, src, k, cols, row, col, 4);
    else if (type == T_F16 || col != 1 || cols < PANEL) {
        copy_panel(dst, src, k, cols, row, col, 2);
        src = dst, row = PANEL;
    }
    for (int64_t r = 0; type == T_BF16 && r < k; r++) { /* in pairs, as tiles.h reads them */
        typedef uint16_t half __attribute__((vector_size(PANEL)));
        typedef uint32_t pairs __attribute__((vector_size(2 * PANEL)));
        half items[2];
        memcpy(items, src + r * row * 2, sizeof items);
        pairs paired = __builtin_convertvector(items[0], pairs) |
                       __builtin_convertvector(items[1], pairs) << 16;
        memcpy(dst + r * PANEL * 2, &paired, sizeof paired);
    }
}

/* A few rows at a time across the panels, to read each source row in one sweep. */
static void pack_block(int type, char *dst, const char *src, int64_t k, int64_t n, int64_t row,
                       int64_t col) {
    int64_t size = float_size(type), band = col == 1 ? 16 : k;
    for (int64_t r = 0; r < k; r += band)
        for (int64_t c = 0; c < n; c += PANEL)
            pack_panel(type, dst + (c * k + r * PANEL) * size, src + (r * row + c * col) * size,
                       least(band, k - r), least(PANEL, n - c), row, col);
}

static effort pack_prepare(const request *r, void *params) {
    pack_params *p = params;
    const tensor *x = &r->operands[PACK_X];
    *p = (pack_params){.k = extent(x, 2),
                       .n = extent(x, 1),
                       .row = pitch(x, 2),
                       .col = pitch(x, 1),
                       .type = x->type,
                       .batch = walk_of(x, 2)};
    p->block_n = PANEL * most(8, ceil_div(GRAIN, p->k * PANEL));
    return (effort){walk_length(&p->batch) * ceil_div(p->n, p->block_n), 0};
}

static void pack_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const pack_params *p = params;
    int64_t size = float_size(p->type), groups = ceil_div(p->n, p->block_n), batch = task / groups;
    int64_t column = task % groups * p->block_n, padded = round_up(p->n, PANEL);
    pack_block(p->type, operands[PACK_OUT] + (batch * padded + column) * p->k * size,
               operands[PACK_X] + (walk_offset(&p->batch, batch) + column * p->col) * size, p->k,
               least(p->block_n, p->n - column), p->row, p->col);
}

static const kernel pack_kernel = {pack_prepare, pack_task, sizeof(pack_params)};
