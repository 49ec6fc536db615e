/* Matrix products with a fused epilogue. B is packed into panels of 16 columns, in fp32 or bf16. */
#pragma once
#include "copy.h"
#include "tiles.h"
#include "windows.h"

/* Packs k rows of up to PANEL columns, padding with zeros. */
static void pack_panel(int type, char *dst, const char *src, int64_t k, int64_t cols, int64_t row,
                       int64_t col) {
    int64_t size = float_size(type);
    if (cols < PANEL) memset(dst, 0, k * PANEL * size);
    if (type == T_F32) {
        if (col == 1 && cols == PANEL)
            for (int64_t r = 0; r < k; r++) memcpy(dst + r * PANEL * 4, src + r * row * 4, PANEL * 4);
        else if (row == 1) transpose_tile(dst, PANEL * 4, src, col * 4, k, cols, 4);
        else copy_items(dst, PANEL * 4, 4, src, row * 4, col * 4, k, cols, 4);
        return;
    }
    int whole_rows = col == 1 && cols == PANEL;
    if (!whole_rows) {
        if (row == 1) transpose_tile(dst, PANEL * 2, src, col * 2, k, cols, 2);
        else copy_items(dst, PANEL * 2, 2, src, row * 2, col * 2, k, cols, 2);
        src = dst, row = PANEL;
    }
    for (int64_t r = 0; r < k; r++) {
        vu low = (vu)load_as(T_BF16, src, r * row, LANES) >> 16;
        store(dst + r * PANEL * 2, (vf)(low | (vu)load_as(T_BF16, src, r * row + LANES, LANES)));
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

static void pack_task(const void *params, char *const *operands, int64_t task, char *scratch) {
    (void)scratch;
    const pack_params *p = params;
    int64_t size = float_size(p->type), groups = ceil_div(p->n, p->block_n), batch = task / groups;
    int64_t column = task % groups * p->block_n, padded = ceil_div(p->n, PANEL) * PANEL;
    pack_block(p->type, operands[0] + (batch * padded + column) * p->k * size,
               operands[1] + (walk_offset(&p->batch, batch) + column * p->col) * size, p->k,
               least(p->block_n, p->n - column), p->row, p->col);
}

/* Covers `across` strips of `width` columns from `column` on, the last of which may be narrower.
 * Rows are dealt evenly to tiles, since one of under four rows cannot fill the FMA units.
 * While a strip is in use the next is prefetched; p->ahead is what follows the last, or null
 * if B is in cache already. */
INLINE void sweep(const product *p, int64_t column, int64_t across, int64_t width, int rows_outer,
                  void (*run)(const product *)) {
    product t = *p;
    int64_t down = ceil_div(p->m, TILE_ROWS), height = p->m / down, taller = p->m % down;
    t.ahead_step = p->ahead && !rows_outer ? ceil_div(p->row_bytes, down) : 0;
    for (int64_t outer = 0; outer < (rows_outer ? down : across); outer++)
        for (int64_t inner = 0; inner < (rows_outer ? across : down); inner++) {
            int64_t i = rows_outer ? outer : inner, left = column + (rows_outer ? inner : outer) * width;
            move_tile(&t, p, i * height + least(i, taller), left);
            t.m = height + (i < taller), t.n = least(width, p->n - left);
            t.ahead = left + width < p->n || !p->ahead ? t.b + width / PANEL * p->panel_bytes : p->ahead;
            t.ahead += i * t.ahead_step * p->k;
            run(&t);
        }
}

INLINE void any_tile(const product *t) { tiles[t->m](t); }

static void multiply(const product *p, int rows_outer) {
    int64_t column = 0;
#ifdef AVX2
    if (ops_wide && p->n >= 2 * PANEL) { /* strips of four panels, and none left with only one */
        int64_t panels = p->n / PANEL, fours = (panels - 2) / WIDE_PANELS;
        sweep(p, 0, fours, WIDE_PANELS * PANEL, rows_outer, any_wide_tile);
        for (panels -= fours * WIDE_PANELS, column = fours * WIDE_PANELS * PANEL; panels;) {
            int64_t strip = panels > WIDE_PANELS ? 3 : panels;
            sweep(p, column, 1, strip * PANEL, rows_outer, any_wide_tile);
            panels -= strip, column += strip * PANEL;
        }
    }
#endif
    if (p->m <= 2) { /* these take several panels at once instead */
        product t = *p;
        for (t.n = 4 / p->m * PANEL; column + t.n <= p->n; column += t.n) {
            move_tile(&t, p, 0, column);
            t.ahead = t.b + 16 * p->row_bytes, t.ahead_step = p->row_bytes;
            (p->m == 1 ? tile_1x4 : tile_2x2)(&t);
        }
    }
    sweep(p, column, ceil_div(p->n - column, PANEL), PANEL, rows_outer, any_tile);
}

/* Columns [k, k + block->k) of a block of A, as fp32: in place if they lie so, else in `buffer`. */
static void read_rows(const gemm_params *p, product *block, const char *a, int64_t row, int64_t k,
                      float *buffer) {
    if (p->a_type == T_F32 && !p->window.taps) {
        block->a = (const float *)a + row * p->lda + k, block->lda = p->lda;
        return;
    }
    block->a = buffer, block->lda = p->block_k + PANEL;
    if (p->window.taps)
        gather_windows(&p->window, buffer, block->lda, p->a_type, a, row, block->m, k, block->k,
                       (const char **)(buffer + ceil_div(p->block_m * block->lda, 2) * 2));
    else
        for (int64_t r = 0; r < block->m; r++)
            copy_run(T_BF16, buffer + r * block->lda, a, (row + r) * p->lda + k, block->k);
}

/* Scratch holds whichever are needed of: C in fp32, packed B, and A in fp32. */
static void gemm_task(const void *params, char *const *operands, int64_t task, char *scratch) {
    const gemm_params *p = params;
    const ending *e = &p->ending;
    int64_t down = ceil_div(p->m, p->block_m), across = ceil_div(p->n, p->block_n);
    int64_t batch = task / (down * across), row = task / across % down * p->block_m;
    int64_t column = task % across * p->block_n, at = batch * p->c_batch + row * p->ldc + column;
    int64_t size = float_size(p->b_type), direct = e->out_type == T_F32;
    const char *a = operands[1] + walk_offset(&p->a_batch, batch) * float_size(p->a_type);
    const char *b = operands[2] + (walk_offset(&p->b_batch, batch) + column / PANEL * p->b_panel) * size;
    char *panels = scratch + (direct ? 0 : 4 * p->block_m * (p->block_n + PANEL));
    float *rows = (float *)panels + (p->pack ? p->block_k * p->block_n : 0);
    product block = {
        .m = least(p->block_m, p->m - row), .n = least(p->block_n, p->n - column),
        .start = operands[3] ? (const float *)operands[3] + batch * p->bias_batch + column : NULL,
        .c = direct ? (float *)operands[0] + at : (float *)scratch,
        .ldc = direct ? p->ldc : p->block_n + PANEL, .ld_residual = p->ldc,
        .row_bytes = p->b_row * size, .panel_bytes = p->b_panel * size,
        .b_type = p->b_type, .low = e->low, .high = e->high,
    };
    const char *residual = operands[4];
    if (residual && e->residual_type == T_BF16) { /* the sums start from it */
        for (int64_t r = 0; r < block.m; r++)
            EACH_VECTOR(i, n, block.n, {
                vf y = load_as(T_BF16, residual, at + r * p->ldc + i, n);
                store_n(block.c + r * block.ldc + i, block.start ? y + load_n(block.start + i, n) : y, n);
            });
        block.start = block.c, block.ld_start = block.ldc, residual = NULL;
    }
    for (int64_t k = 0; k < p->k; k += p->block_k) {
        block.k = least(p->block_k, p->k - k);
        read_rows(p, &block, a, row, k, rows);
        block.b = b + k * p->b_row * size;
        block.ahead = block.b + block.k * p->b_row * size;
        if (k + block.k == p->k) {
            block.ahead = b + p->block_n / PANEL * block.panel_bytes;
            block.residual = residual ? (const float *)residual + at : NULL;
            block.clamp = e->clamp;
        }
        if (p->pack) {
            pack_block(p->b_type, panels, block.b, block.k, block.n, p->b_row, p->b_panel / PANEL);
            block.b = panels, block.row_bytes = PANEL * size, block.panel_bytes = block.k * PANEL * size;
        }
        if (!p->prefetch) block.ahead = NULL;
        multiply(&block, p->rows_outer);
        block.start = block.c, block.ld_start = block.ldc;
    }
    for (int64_t r = 0; r < block.m && (e->activation || !direct); r++) {
        float *c = block.c + r * block.ldc;
        if (e->activation) apply(e->activation, c, c, c, c, block.n);
        if (!direct) write_run(e->out_type, operands[0], at + r * p->ldc, c, block.n);
    }
}
