/* Matrix products with a fused epilogue. B is packed into panels of 16 columns of its own type. */
#pragma once
#include "coded.h"
#include "pack.h"
#include "tiles.h"
#include "windows.h"

/* Multiply-adds below which a second thread does not pay for waking it. */
enum { TASK_WORK = 1 << 18 };
/* Converting fp16 takes the FMA units' turns, so from this many rows it is done once for all. */
enum { WIDENING_ROWS = 4 * TILE_ROWS };

/* A stack of matrices. */
typedef struct {
    int type;
    int64_t row;
    walk batch;
} stack;

/* If `window` has taps, A's rows are those windows. */
typedef struct {
    int64_t m, n, k, b_panel, bias_batch, block_m, block_n, block_k;
    int rows_outer, prefetch;
    int in_runs;     /* A's windows are read where they lie, a tap at a time */
    int pack;        /* B is a plain matrix, and each task packs what it needs into its scratch */
    int64_t widened; /* how many columns of B at a time a task widens into its scratch, if any */
    stack a, b, c, residual, gate;
    ending ending;
    coding coding;
    window window;
} gemm_params;

/* Rows and panels are dealt evenly to tiles, since a small one cannot fill the FMA units.
 * While a strip of panels is in use the next is prefetched; p->ahead is what follows the last, or
 * null if B is in cache already. A row or two wait on memory, and prefetch their own strip. */
static void multiply(const product *p, int rows_outer) {
    product t = *p;
    const int64_t panels = ceil_div(p->n, PANEL), across = ceil_div(panels, tile_panels(p->m));
    const int64_t down = ceil_div(p->m, TILE_ROWS), height = p->m / down, taller = p->m % down;
    const int64_t width = panels / across, wider = panels % across;
    const int streams = p->m <= 2;
    t.ahead_step = streams || (p->ahead && !rows_outer) ? ceil_div(p->row_bytes, down) : 0;
    for (int64_t outer = 0; outer < (rows_outer ? down : across); outer++)
        for (int64_t inner = 0; inner < (rows_outer ? across : down); inner++) {
            const int64_t i = rows_outer ? outer : inner, j = rows_outer ? inner : outer;
            const int64_t left = (j * width + least(j, wider)) * PANEL, own = width + (j < wider);
            move_tile(&t, p, i * height + least(i, taller), left);
            t.m = height + (i < taller), t.n = least(own * PANEL, p->n - left);
            t.ahead = streams                       ? t.b + 16 * p->row_bytes
                      : j + 1 < across || !p->ahead ? t.b + own * p->panel_bytes
                                                    : p->ahead;
            t.ahead += i * t.ahead_step * p->k;
            tiles[t.m][own](&t);
        }
}

/* Multiplies by whole panels of codes, as they are. */
static void multiply_coded(const product *p, const coding *c) {
    product t = *p;
    vf sums[ROUNDED_ROWS * PANEL_VECTORS];
    for (int64_t column = 0; column < p->n; column += PANEL)
        for (int64_t row = 0; row < p->m; row += ROUNDED_ROWS) {
            move_tile(&t, p, row, column);
            t.m = least(ROUNDED_ROWS, p->m - row), t.n = least(PANEL, p->n - column);
            multiply_tile(c, &(coded_tile){t.a, t.b, (float *)sums, t.m, t.k, t.lda});
            finish_edge(&t, sums, PANEL_VECTORS);
        }
}

/* Multiplies by panels of fp16, or by those of codes from term `first` on. `buffer` holds a few
 * columns of them at a time, in fp32. */
static void multiply_widened(const gemm_params *g, const product *p, int64_t first, float *buffer) {
    const int64_t width = g->widened, k = round_up(p->k, 8);
    product strip = *p;
    strip.b_type = T_F32, strip.row_bytes = 4 * PANEL, strip.panel_bytes = 4 * PANEL * k;
    for (int64_t column = 0; column < p->n; column += width) {
        move_tile(&strip, p, 0, column);
        strip.n = least(width, p->n - column);
        const char *panel = strip.b;
        for (int64_t left = 0; left < strip.n; left += PANEL, panel += p->panel_bytes)
            if (g->coding.bits) decode(&g->coding, buffer + left * k, panel, first, first + k);
            else copy_run(T_F16, buffer + left * k, panel, 0, PANEL * p->k);
        strip.b = (const char *)buffer;
        strip.ahead = p->ahead && column + width < p->n ? panel : p->ahead;
        if (g->coding.bits) strip.ahead = NULL; /* decoding prefetches for itself */
        multiply(&strip, g->rows_outer);
    }
}

/* Columns [k, k + block->k) of a block of A, as fp32: in place if they lie so, else in `buffer`. */
static void read_rows(const gemm_params *p, product *block, const char *a, int64_t row, int64_t k,
                      float *buffer) {
    if (p->a.type == T_F32 && !p->window.taps) {
        block->a = (const float *)a + row * p->a.row + k, block->lda = p->a.row;
        return;
    }
    block->a = buffer, block->lda = p->block_k + PANEL;
    if (p->window.taps)
        gather_windows(&p->window, buffer, block->lda, p->a.type, a, row, block->m, k, block->k,
                       (const char **)(buffer + ceil_div(p->block_m * block->lda, 2) * 2));
    else
        for (int64_t r = 0; r < block->m; r++)
            WITH_NARROW(
                type, p->a.type,
                copy_run(type, buffer + r * block->lda, a, (row + r) * p->a.row + k, block->k));
}

/* Along a row of the image, windows that meet no padding are evenly spaced. */
static void multiply_runs(const window *w, const product *p, const float *x, int64_t pixel) {
    product part = *p;
    part.k = w->channels, part.lda = w->stride[2] * w->step[3], part.ahead = NULL;
    part.more_runs = w->taps - 1, part.run_pitch = w->dilation[1] * w->step[2];
    for (int64_t done = 0; done < p->m; done += part.m) {
        const place at = place_of(w, pixel + done);
        move_tile(&part, p, done, 0);
        part.a = x + at.image * w->step[0] + at.z * w->stride[0] * w->step[1] +
                 at.y * w->stride[1] * w->step[2] + at.x * part.lda;
        part.m = least(w->out[2] - at.x, p->m - done);
        multiply(&part, 1);
    }
}

static stack stack_of(const tensor *t, int inner) {
    return (stack){t->type, pitch(t, 2), walk_of(t, inner)};
}

/* A block of A stays in L2 while panels of B pass through L1. */
static effort cut_into_tasks(gemm_params *p, int threads) {
    const int64_t m = p->m, n = p->n, batches = walk_length(&p->c.batch);
    const coding *c = &p->coding;
    const int as_codes = c->span || (c->bits && m <= FEW_CODED_ROWS && p->k % 8 == 0);
    const int decodes = c->bits && !as_codes;
    p->block_k = decodes ? even(p->k, 384, 8) : even(p->k, p->pack ? 256 : m > 6 ? 768 : 4096, 1);
    if (as_codes) p->block_k = p->k;
    int64_t rows = p->pack ? least(384, 65536 / p->block_k) : least(192, 49152 / p->block_k);
    if (c->span) rows = least(96, 4 * rows);
    int64_t columns = p->pack ? most(PANEL, least(512, 32768 / p->block_k)) : 256;
    p->block_m = even(m, most(24, rows), 6), p->block_n = even(n, columns, PANEL);
    /* When all of B fits in L2, C is better written along its rows. */
    p->rows_outer = p->k * n <= 1 << 15 && m > most(n, 6);
    int64_t narrowest = (m <= 2 ? WIDE_PANELS : tile_panels(m)) * PANEL; /* the columns of a tile */
    /* Small tasks even out threads that run at different speeds, but cost more if each packs. */
    double work = (double)batches * most(m, 4) * n * p->k / TASK_WORK;
    int64_t wanted = threads > 1 ? fmin((p->pack ? 4 : 10) * threads, work) : 1, tasks;
    while ((tasks = batches * ceil_div(m, p->block_m) * ceil_div(n, p->block_n)) < wanted) {
        int narrow = p->block_n <= most(narrowest, PANEL * (p->pack ? 1 : 2));
        if (p->block_m > 24 && (p->rows_outer || narrow)) p->block_m = even(m, p->block_m / 2, 6);
        else if (p->block_n <= narrowest) break;
        else p->block_n = even(n, p->block_n / 2, p->block_n > 128 ? narrowest : PANEL);
    }
    int64_t floats = p->c.type == T_F32 ? 0 : p->block_m * (p->block_n + PANEL);
    if (decodes || (p->b.type == T_F16 && least(m, p->block_m) >= WIDENING_ROWS))
        p->widened = p->rows_outer ? p->block_n : narrowest;
    floats += p->block_k * p->pack * p->block_n + round_up(p->block_k, 8) * p->widened;
    if (p->window.taps || p->a.type != T_F32)
        floats += p->block_m * (p->block_k + PANEL) + 2 * (p->window.taps + 1);
    return (effort){tasks, 4 * floats};
}

/* All but A, which a convolution reads in its own way. */
static void describe_product(gemm_params *p, const request *r) {
    const tensor *out = &r->operands[GEMM_OUT], *b = &r->operands[GEMM_B];
    const gemm_options *options = r->options;
    p->ending = options->ending, p->coding = options->coding;
    p->m = extent(out, 2), p->n = extent(out, 1);
    p->k = p->coding.bits ? p->coding.terms : extent(b, 2);
    p->c = stack_of(out, 2), p->residual = stack_of(&r->operands[GEMM_RESIDUAL], 2);
    p->prefetch = b->ndim > out->ndim;
    p->b = stack_of(b, 2 + p->prefetch);
    p->b_panel = p->prefetch ? pitch(b, 3) : PANEL * pitch(b, 1);
    /* Rows of B that stay in L1 serve as panels where they are. */
    int in_place = b->type == T_F32 && p->b.row == p->n && pitch(b, 1) == 1 && p->n % PANEL == 0 &&
                   p->k * p->n <= 1 << 12;
    p->pack = !p->prefetch && !in_place;
}

static effort gemm_prepare(const request *r, void *params) {
    gemm_params *p = params;
    describe_product(p, r);
    p->a = stack_of(&r->operands[GEMM_A], 2), p->gate = stack_of(&r->operands[GEMM_GATE], 2);
    return cut_into_tasks(p, r->threads);
}

_Static_assert((int)CONV_X == GEMM_A && (int)CONV_RESIDUAL == GEMM_RESIDUAL, "they share a task");

static effort conv_prepare(const request *r, void *params) {
    gemm_params *p = params;
    const tensor *x = &r->operands[CONV_X];
    describe_product(p, r);
    window *w = &p->window;
    *w = window_of(x, r->sizes);
    int64_t groups = r->operands[CONV_OUT].shape[0];
    w->channels /= groups, p->bias_batch = p->n;
    p->a = (stack){.type = x->type, .batch = {1, {groups}, {w->channels}}};
    if ((p->a.row = pointwise_pitch(w, x))) w->taps = 0;
    /* With no padding in the way, a whole row of the kernel is gathered as one run. */
    else if (w->step[3] == w->channels && w->dilation[2] == 1 && !w->before[2] && !w->after[2])
        w->channels *= w->kernel[2], w->taps /= w->kernel[2], w->kernel[2] = 1;
    const effort needed = cut_into_tasks(p, r->threads);
    p->in_runs = w->taps == w->kernel[1] && x->type == T_F32 && p->block_k == p->k && !p->widened &&
                 !p->coding.bits && !is_padded(w) && w->out[2] >= 4 * TILE_ROWS;
    return needed;
}

INLINE char *item_of(const stack *s, char *base, int64_t batch, int64_t row, int64_t column) {
    return base + (walk_offset(&s->batch, batch) + row * s->row + column) * float_size(s->type);
}

/* Scratch holds whichever are needed of: C in fp32, packed B, widened B, and A in fp32. */
static void gemm_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const gemm_params *p = params;
    const ending *e = &p->ending;
    int64_t down = ceil_div(p->m, p->block_m), across = ceil_div(p->n, p->block_n);
    int64_t batch = task / (down * across), row = task / across % down * p->block_m;
    int64_t column = task % across * p->block_n;
    int64_t size = float_size(p->b.type), direct = p->c.type == T_F32;
    char *c = item_of(&p->c, operands[GEMM_OUT], batch, row, column);
    const char *a = item_of(&p->a, operands[GEMM_A], batch, 0, 0);
    const char *b = item_of(&p->b, operands[GEMM_B], batch, 0, column / PANEL * p->b_panel);
    const float *bias = (const float *)operands[GEMM_BIAS];
    char *residual = operands[GEMM_RESIDUAL],
         *gate = p->gate.batch.ndim ? operands[GEMM_GATE] : NULL;
    if (residual) residual = item_of(&p->residual, residual, batch, row, column);
    if (gate) gate = item_of(&p->gate, gate, batch, row, column);
    char *panels = worker->scratch + (direct ? 0 : 4 * p->block_m * (p->block_n + PANEL));
    float *widened = (float *)panels + p->pack * p->block_k * p->block_n;
    float *rows = widened + round_up(p->block_k, 8) * p->widened;
    product block = {.m = least(p->block_m, p->m - row),
                     .n = least(p->block_n, p->n - column),
                     .start = bias ? bias + batch * p->bias_batch + column : NULL,
                     .c = (float *)(direct ? c : worker->scratch),
                     .ldc = direct ? p->c.row : p->block_n + PANEL,
                     .ld_residual = p->residual.row,
                     .row_bytes = p->b.row * size,
                     .panel_bytes = p->b_panel * size,
                     .b_type = p->b.type,
                     .low = e->low,
                     .high = e->high};
    if (residual && p->residual.type != T_F32) { /* the sums start from it */
        for (int64_t r = 0; r < block.m; r++)
            EACH_VECTOR(i, n, block.n, {
                vf y = load_as(p->residual.type, residual, r * p->residual.row + i, n);
                store_n(block.c + r * block.ldc + i,
                        block.start ? y + load_n(block.start + i, n) : y, n);
            });
        block.start = block.c, block.ld_start = block.ldc, residual = NULL;
    }
    for (int64_t k = 0; k < p->k; k += p->block_k) {
        block.k = least(p->block_k, p->k - k);
        if (!p->in_runs) read_rows(p, &block, a, row, k, rows);
        block.b = p->coding.bits ? b : b + k * p->b.row * size;
        block.ahead = block.b + block.k * p->b.row * size;
        block.residual = k ? NULL : (const float *)residual;
        if (k + block.k == p->k)
            block.ahead = b + p->block_n / PANEL * block.panel_bytes, block.clamp = e->clamp;
        if (p->pack) {
            pack_block(p->b.type, panels, block.b, block.k, block.n, p->b.row, p->b_panel / PANEL);
            block.b = panels, block.row_bytes = PANEL * size,
            block.panel_bytes = block.k * PANEL * size;
        }
        if (!p->prefetch) block.ahead = NULL;
        if (p->in_runs) multiply_runs(&p->window, &block, (const float *)a, row);
        else if (p->widened) multiply_widened(p, &block, k, widened);
        else if (p->coding.bits) multiply_coded(&block, &p->coding);
        else multiply(&block, p->rows_outer);
        block.start = block.c, block.ld_start = block.ldc;
    }
    activate(e, block.c, block.m, block.n, block.ldc);
    for (int64_t r = 0; r < block.m && (gate || !direct); r++) {
        float *sums = block.c + r * block.ldc;
        if (gate)
            EACH_VECTOR(i, n, block.n, {
                vf factor = load_as(p->gate.type, gate, r * p->gate.row + i, n);
                store_n(sums + i, load_n(sums + i, n) * factor, n);
            });
        if (!direct) write_run(p->c.type, c, r * p->c.row, sums, block.n);
    }
}

static const kernel gemm_kernel = {gemm_prepare, gemm_task, sizeof(gemm_params)};
static const kernel conv_kernel = {conv_prepare, gemm_task, sizeof(gemm_params)};
