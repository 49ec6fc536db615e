/* The innermost loops of a matrix product: a few rows of C, held in registers.
 * A bf16 panel pairs columns j and j + 8 in one word, so a shift and a mask widen a whole row. */
#pragma once
#include "endings.h"

/* Six rows of a panel fill 12 of AVX2's 16 registers and 24 of NEON's 32, and of four panels 24 of
 * AVX-512's. */
enum { TILE_ROWS = 6, WIDE_PANELS = 4 };

/* A row or two leave registers for more panels. */
INLINE int64_t tile_panels(int64_t rows) {
    return LANES == PANEL || rows == 1 ? WIDE_PANELS : rows == 2 ? 2 : 1;
}

INLINE vf panel_vector(int type, const char *row, int v) {
    if (type != T_BF16) return load_as(type, row, v * LANES, LANES);
#ifdef AVX512
    const vu bytes = {0x01008080, 0x05048080, 0x09088080, 0x0d0c8080, 0x01008080, 0x05048080,
                      0x09088080, 0x0d0c8080, 0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080,
                      0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080};
    return (vf)_mm512_shuffle_epi8(_mm512_broadcast_i64x4(_mm256_loadu_si256((const void *)row)),
                                   (__m512i)bytes);
#else
    vu pairs = (vu)load(row + VECTOR_BYTES * (v % (PANEL_VECTORS / 2)));
    return (vf)(v >= PANEL_VECTORS / 2 ? pairs & 0xffff0000 : pairs << 16);
#endif
}

/* C = clamp(A B + start + residual): a block of a product, or one tile of that block. */
typedef struct {
    int64_t m, n, k;
    const float *a, *start, *residual; /* start is a bias (ld_start 0), C so far, or null */
    const char *b, *ahead;             /* ahead: memory to prefetch meanwhile */
    float *c;
    int64_t lda, ld_start, ld_residual, ldc, row_bytes, panel_bytes, ahead_step;
    int64_t more_runs, run_pitch; /* a row of A may be several runs of k items, this far apart */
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
            if (t->clamp) y = clamped(t->low, t->high, y);
            store_n(t->c + r * t->ldc + i, y, n);
        });
}

#if LANES == 16 /* a tile's step is long enough as it is */
#define UNROLL_TERMS
#else
#define UNROLL_TERMS _Pragma("GCC unroll 4")
#endif
#define EACH_ACCUMULATOR(r, v) \
    UNROLLED (r, rows)         \
        UNROLLED (v, PANEL_VECTORS * panels)

INLINE void tile(const product *t, const int rows, const int panels, const int type,
                 const int prefetch) {
    vf acc[TILE_ROWS][WIDE_PANELS * PANEL_VECTORS];
    const float *a = t->a, *a_lower = a + 3 * t->lda;
    const char *b = t->b, *ahead = t->ahead;
    const int64_t lda = t->lda, ahead_step = t->ahead_step;
    const int64_t row_bytes = t->row_bytes, panel_bytes = t->panel_bytes;
    EACH_ACCUMULATOR (r, v) acc[r][v] = splat(0);
    UNROLLED (r, rows)
        UNROLLED (j, panels) {
            __builtin_prefetch(t->c + r * t->ldc + j * PANEL + PANEL - 1, 1);
            if (t->residual && t->residual != t->c)
                __builtin_prefetch(t->residual + r * t->ld_residual + j * PANEL + PANEL - 1);
        }
    for (int64_t runs = t->more_runs; runs >= 0; runs--) {
        UNROLL_TERMS
        for (int64_t k = t->k; k > 0; k--) {
            vf row[WIDE_PANELS * PANEL_VECTORS];
            UNROLLED (j, panels) {
                UNROLLED (v, PANEL_VECTORS)
                    row[PANEL_VECTORS * j + v] = panel_vector(type, b + j * panel_bytes, v);
                if (prefetch) __builtin_prefetch(ahead + j * panel_bytes, 0, 2);
            }
            EACH_ACCUMULATOR (r, v)
                acc[r][v] =
                    madd(splat(r < 3 ? a[r * lda] : a_lower[(r - 3) * lda]), row[v], acc[r][v]);
            a++, a_lower++, b += row_bytes, ahead += ahead_step;
        }
        a += t->run_pitch - t->k, a_lower += t->run_pitch - t->k;
    }
    if (LANES < PANEL && t->n < panels * PANEL) {
        vf spilled[rows * PANEL_VECTORS * panels];
        EACH_ACCUMULATOR (r, v) spilled[r * PANEL_VECTORS * panels + v] = acc[r][v];
        finish_edge(t, spilled, PANEL_VECTORS * panels);
        return;
    }
    /* AVX-512's masks make a short last vector free. */
    const int64_t last = t->n - (panels - 1) * PANEL, ldc = t->ldc;
#define LANES_OF(v) (LANES == PANEL && v == panels - 1 ? last : LANES)
    if (t->start)
        EACH_ACCUMULATOR (r, v)
            acc[r][v] += load_n(t->start + r * t->ld_start + v * LANES, LANES_OF(v));
    if (t->residual)
        EACH_ACCUMULATOR (r, v)
            acc[r][v] += load_n(t->residual + r * t->ld_residual + v * LANES, LANES_OF(v));
    if (t->clamp)
        EACH_ACCUMULATOR (r, v) acc[r][v] = clamped(t->low, t->high, acc[r][v]);
    float *c = t->c;
    EACH_ACCUMULATOR (r, v) store_n(c + r * ldc + v * LANES, acc[r][v], LANES_OF(v));
}

#define TILE(rows, panels)                                                                    \
    static void tile_##rows##x##panels(const product *t) {                                    \
        if (t->b_type != T_F32) WITH_NARROW(type, t->b_type, tile(t, rows, panels, type, 1)); \
        else if (t->ahead_step) tile(t, rows, panels, T_F32, 1);                              \
        else tile(t, rows, panels, T_F32, 0);                                                 \
    }
#define LIST_TILE(rows, panels) [rows][panels] = tile_##rows##x##panels,
#define ANY_WIDTH(X, rows) X(rows, 1) X(rows, 2) X(rows, 3) X(rows, 4)
#if LANES == 16
#define TILES(X) \
    ANY_WIDTH(X, 1) ANY_WIDTH(X, 2) ANY_WIDTH(X, 3) ANY_WIDTH(X, 4) ANY_WIDTH(X, 5) ANY_WIDTH(X, 6)
#else
#define TILES(X) ANY_WIDTH(X, 1) X(2, 1) X(2, 2) X(3, 1) X(4, 1) X(5, 1) X(6, 1)
#endif
TILES(TILE)
static void (*const tiles[TILE_ROWS + 1][WIDE_PANELS + 1])(const product *) = {TILES(LIST_TILE)};

INLINE void move_tile(product *t, const product *p, int64_t row, int64_t column) {
    t->a = p->a + row * p->lda;
    t->b = p->b + column / PANEL * p->panel_bytes;
    t->c = p->c + row * p->ldc + column;
    if (p->start) t->start = p->start + row * p->ld_start + column;
    if (p->residual) t->residual = p->residual + row * p->ld_residual + column;
}
