/* Matrix products with a fused epilogue. B is packed into panels of 16 columns, in fp32 or bf16.
 * A bf16 panel pairs columns j and j + 8 in one word, so a shift and a mask widen a whole row. */
#pragma once
#include "copy.h"
#include "windows.h"

enum { TILE_ROWS = 6 };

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

INLINE vf panel_half(int type, const char *row, int half) {
    if (type == T_F32) return load(row + 4 * LANES * half);
    return (vf)(half ? (vu)load(row) & 0xffff0000 : (vu)load(row) << 16);
}

/* C = clamp(A B + start + residual): a block of a product, or one tile of that block. */
typedef struct {
    int64_t m, n, k;
    const float *a, *start, *residual; /* start is a bias (ld_start 0), C so far, or null */
    const char *b, *ahead;             /* ahead: memory to prefetch meanwhile */
    float *c;
    int64_t lda, ld_start, ld_residual, ldc, row_bytes, panel_bytes, ahead_step;
    int b_type, clamp;
    float low, high;
} product;

/* Out of line, so that the ragged edge does not cost the main loop its registers. */
static __attribute__((noinline)) void finish_edge(const product *t, const vf *acc, int vectors) {
    for (int64_t r = 0; r < t->m; r++)
        EACH_VECTOR(i, n, t->n, {
            vf y = acc[r * vectors + i / LANES];
            if (t->start) y += load_n(t->start + r * t->ld_start + i, n);
            if (t->residual) y += load_n(t->residual + r * t->ld_residual + i, n);
            if (t->clamp) y = below(splat(t->high), above(splat(t->low), y));
            store_n(t->c + r * t->ldc + i, y, n);
        });
}

#define EACH_ACCUMULATOR \
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < 2 * panels; v++)

INLINE void tile(const product *t, const int rows, const int panels, const int type,
                 const int prefetch) {
    vf acc[TILE_ROWS][8];
    const float *a = t->a, *a_lower = a + 3 * t->lda;
    const char *b = t->b, *ahead = t->ahead;
    const int64_t lda = t->lda, ahead_step = t->ahead_step;
    const int64_t row_bytes = t->row_bytes, panel_bytes = t->panel_bytes;
    EACH_ACCUMULATOR acc[r][v] = splat(0);
    UNROLL for (int r = 0; r < rows; r++) {
        __builtin_prefetch(t->c + r * t->ldc + PANEL - 1, 1);
        if (t->residual) __builtin_prefetch(t->residual + r * t->ld_residual + PANEL - 1);
    }
    _Pragma("GCC unroll 4") for (int64_t k = t->k; k > 0; k--) {
        vf row[8];
        UNROLL for (int j = 0; j < panels; j++) {
            row[2 * j] = panel_half(type, b + j * panel_bytes, 0);
            row[2 * j + 1] = panel_half(type, b + j * panel_bytes, 1);
            if (prefetch) __builtin_prefetch(ahead + j * panel_bytes, 0, 2);
        }
        EACH_ACCUMULATOR acc[r][v] = madd(splat(r < 3 ? a[r * lda] : a_lower[(r - 3) * lda]), row[v], acc[r][v]);
        a++, a_lower++, b += row_bytes, ahead += ahead_step;
    }
    if (t->n < panels * PANEL) {
        vf spilled[rows * 2 * panels];
        EACH_ACCUMULATOR spilled[r * 2 * panels + v] = acc[r][v];
        finish_edge(t, spilled, 2 * panels);
        return;
    }
    if (t->start) EACH_ACCUMULATOR acc[r][v] += load(t->start + r * t->ld_start + v * LANES);
    if (t->residual) EACH_ACCUMULATOR acc[r][v] += load(t->residual + r * t->ld_residual + v * LANES);
    if (t->clamp) EACH_ACCUMULATOR acc[r][v] = below(splat(t->high), above(splat(t->low), acc[r][v]));
    float *c = t->c;
    const int64_t ldc = t->ldc;
    EACH_ACCUMULATOR store(c + r * ldc + v * LANES, acc[r][v]);
}

#define TILE(rows, panels)                                            \
    static void tile_##rows##x##panels(const product *t) {            \
        if (t->b_type == T_BF16) tile(t, rows, panels, T_BF16, 1);    \
        else if (t->ahead_step) tile(t, rows, panels, T_F32, 1);      \
        else tile(t, rows, panels, T_F32, 0);                         \
    }
TILE(1, 1) TILE(2, 1) TILE(3, 1) TILE(4, 1) TILE(5, 1) TILE(6, 1) TILE(1, 4) TILE(2, 2)
static void (*const tiles[])(const product *) = {NULL,     tile_1x1, tile_2x1, tile_3x1,
                                                 tile_4x1, tile_5x1, tile_6x1};

INLINE void move_tile(product *t, const product *p, int64_t row, int64_t column) {
    t->a = p->a + row * p->lda;
    t->b = p->b + column / PANEL * p->panel_bytes;
    t->c = p->c + row * p->ldc + column;
    if (p->start) t->start = p->start + row * p->ld_start + column;
    if (p->residual) t->residual = p->residual + row * p->ld_residual + column;
}

/* Rows are dealt evenly to tiles, since one of under four rows cannot fill the FMA units.
 * While a panel is in use the next is prefetched; p->ahead is what follows the last, or null
 * if B is in cache already. */
static void multiply(const product *p, int rows_outer) {
    product t = *p;
    int64_t row_bytes = p->row_bytes, column = 0;
    if (p->m <= 2) /* these take several panels at once instead */
        for (t.n = 4 / p->m * PANEL; column + t.n <= p->n; column += t.n) {
            move_tile(&t, p, 0, column);
            t.ahead = t.b + 16 * row_bytes, t.ahead_step = row_bytes;
            (p->m == 1 ? tile_1x4 : tile_2x2)(&t);
        }
    int64_t down = ceil_div(p->m, TILE_ROWS), across = ceil_div(p->n - column, PANEL);
    int64_t height = p->m / down, taller = p->m % down;
    t.ahead_step = p->ahead && !rows_outer ? ceil_div(row_bytes, down) : 0;
    for (int64_t outer = 0; outer < (rows_outer ? down : across); outer++)
        for (int64_t inner = 0; inner < (rows_outer ? across : down); inner++) {
            int64_t i = rows_outer ? outer : inner, j = rows_outer ? inner : outer;
            move_tile(&t, p, i * height + least(i, taller), column + j * PANEL);
            t.m = height + (i < taller), t.n = least(PANEL, p->n - column - j * PANEL);
            t.ahead = j + 1 < across || !p->ahead ? t.b + p->panel_bytes : p->ahead;
            t.ahead += i * t.ahead_step * p->k;
            tiles[t.m](&t);
        }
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
