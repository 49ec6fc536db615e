/* The innermost loops of a matrix product: a few rows of C, held in registers.
 * A bf16 panel pairs columns j and j + 8 in one word, so a shift and a mask widen a whole row. */
#pragma once
#include "simd.h"

/* Six rows of a panel fill 12 of AVX2's 16 registers, and 24 of NEON's 32. */
enum { TILE_ROWS = 6, WIDE_PANELS = 4 };

INLINE vf panel_vector(int type, const char *row, int v) {
    if (type != T_BF16) return load_as(type, row, v * LANES, LANES);
    vu pairs = (vu)load(row + VECTOR_BYTES * (v % (PANEL_VECTORS / 2)));
    return (vf)(v >= PANEL_VECTORS / 2 ? pairs & 0xffff0000 : pairs << 16);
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

#define EACH_ACCUMULATOR(r, v) \
    UNROLLED (r, rows)         \
        UNROLLED (v, PANEL_VECTORS * panels)

INLINE void tile(const product *t, const int rows, const int panels, const int type,
                 const int prefetch) {
    vf acc[TILE_ROWS][4 * PANEL_VECTORS];
    const float *a = t->a, *a_lower = a + 3 * t->lda;
    const char *b = t->b, *ahead = t->ahead;
    const int64_t lda = t->lda, ahead_step = t->ahead_step;
    const int64_t row_bytes = t->row_bytes, panel_bytes = t->panel_bytes;
    EACH_ACCUMULATOR (r, v) acc[r][v] = splat(0);
    UNROLL
    for (int r = 0; r < rows; r++) {
        __builtin_prefetch(t->c + r * t->ldc + PANEL - 1, 1);
        if (t->residual) __builtin_prefetch(t->residual + r * t->ld_residual + PANEL - 1);
    }
    _Pragma("GCC unroll 4") for (int64_t k = t->k; k > 0; k--) {
        vf row[4 * PANEL_VECTORS];
        UNROLL
        for (int j = 0; j < panels; j++) {
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++)
                row[PANEL_VECTORS * j + v] = panel_vector(type, b + j * panel_bytes, v);
            if (prefetch) __builtin_prefetch(ahead + j * panel_bytes, 0, 2);
        }
        EACH_ACCUMULATOR (r, v)
            acc[r][v] = madd(splat(r < 3 ? a[r * lda] : a_lower[(r - 3) * lda]), row[v], acc[r][v]);
        a++, a_lower++, b += row_bytes, ahead += ahead_step;
    }
    if (t->n < panels * PANEL) {
        vf spilled[rows * PANEL_VECTORS * panels];
        EACH_ACCUMULATOR (r, v) spilled[r * PANEL_VECTORS * panels + v] = acc[r][v];
        finish_edge(t, spilled, PANEL_VECTORS * panels);
        return;
    }
    if (t->start)
        EACH_ACCUMULATOR (r, v) acc[r][v] += load(t->start + r * t->ld_start + v * LANES);
    if (t->residual)
        EACH_ACCUMULATOR (r, v) acc[r][v] += load(t->residual + r * t->ld_residual + v * LANES);
    if (t->clamp)
        EACH_ACCUMULATOR (r, v) acc[r][v] = below(splat(t->high), above(splat(t->low), acc[r][v]));
    float *c = t->c;
    const int64_t ldc = t->ldc;
    EACH_ACCUMULATOR (r, v) store(c + r * ldc + v * LANES, acc[r][v]);
}

#define TILE(rows, panels)                                                                    \
    static void tile_##rows##x##panels(const product *t) {                                    \
        if (t->b_type != T_F32) WITH_NARROW(type, t->b_type, tile(t, rows, panels, type, 1)); \
        else if (t->ahead_step) tile(t, rows, panels, T_F32, 1);                              \
        else tile(t, rows, panels, T_F32, 0);                                                 \
    }
TILE(1, 1)
TILE(2, 1)
TILE(3, 1)
TILE(4, 1)
TILE(5, 1)
TILE(6, 1)
TILE(1, 4)
TILE(2, 2)
static void (*const tiles[])(const product *) = {NULL,     tile_1x1, tile_2x1, tile_3x1,
                                                 tile_4x1, tile_5x1, tile_6x1};

INLINE void move_tile(product *t, const product *p, int64_t row, int64_t column) {
    t->a = p->a + row * p->lda;
    t->b = p->b + column / PANEL * p->panel_bytes;
    t->c = p->c + row * p->ldc + column;
    if (p->start) t->start = p->start + row * p->ld_start + column;
    if (p->residual) t->residual = p->residual + row * p->ld_residual + column;
}

#ifdef AVX2
#define WITH_AVX512 __attribute__((target("avx512f,avx512bw")))

/* The same sums in the same order, with a whole row of a panel in each register. */
WITH_AVX512 INLINE void wide_tile(const product *t, const int rows, const int panels,
                                  const int type) {
    const uint32_t *words =
        (const uint32_t[]){0x01008080, 0x05048080, 0x09088080, 0x0d0c8080, 0x01008080, 0x05048080,
                           0x09088080, 0x0d0c8080, 0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080,
                           0x03028080, 0x07068080, 0x0b0a8080, 0x0f0e8080};
    const __m512i widen = _mm512_loadu_si512(words);
    const int64_t lda = t->lda, row_bytes = t->row_bytes, panel_bytes = t->panel_bytes;
    const int64_t ahead_step = t->ahead_step, ldc = t->ldc;
    const float *a = t->a, *a_lower = a + 3 * lda;
    const char *b = t->b, *ahead = t->ahead;
    __m512 acc[TILE_ROWS][WIDE_PANELS];
#define EACH_WIDE(r, j) \
    UNROLLED (r, rows)  \
        UNROLLED (j, panels)
    EACH_WIDE (r, j) acc[r][j] = _mm512_setzero_ps();
    for (int64_t k = t->k; k > 0; k--) {
        __m512 row[WIDE_PANELS];
        UNROLL
        for (int j = 0; j < panels; j++) {
            const void *at = b + j * panel_bytes;
            row[j] = type == T_F32   ? _mm512_loadu_ps(at)
                     : type == T_F16 ? _mm512_cvtph_ps(_mm256_loadu_si256(at))
                                     : _mm512_castsi512_ps(_mm512_shuffle_epi8(
                                           _mm512_broadcast_i64x4(_mm256_loadu_si256(at)), widen));
            __builtin_prefetch(ahead + j * panel_bytes, 0, 2);
        }
        EACH_WIDE (r, j)
            acc[r][j] = _mm512_fmadd_ps(_mm512_set1_ps(r < 3 ? a[r * lda] : a_lower[(r - 3) * lda]),
                                        row[j], acc[r][j]);
        a++, a_lower++, b += row_bytes, ahead += ahead_step;
    }
    if (t->start)
        EACH_WIDE (r, j)
            acc[r][j] =
                _mm512_add_ps(acc[r][j], _mm512_loadu_ps(t->start + r * t->ld_start + j * PANEL));
    if (t->residual)
        EACH_WIDE (r, j)
            acc[r][j] = _mm512_add_ps(
                acc[r][j], _mm512_loadu_ps(t->residual + r * t->ld_residual + j * PANEL));
    if (t->clamp)
        EACH_WIDE (r, j)
            acc[r][j] = _mm512_min_ps(_mm512_set1_ps(t->high),
                                      _mm512_max_ps(_mm512_set1_ps(t->low), acc[r][j]));
    float *c = t->c;
    EACH_WIDE (r, j) _mm512_storeu_ps(c + r * ldc + j * PANEL, acc[r][j]);
}

#define WIDE_CASE(rows, panels) \
    case rows * 8 + panels: WITH_FLOAT(type, t->b_type, wide_tile(t, rows, panels, type)); break;
#define WIDE_CASES(rows) \
    WIDE_CASE(rows, 2)   \
    WIDE_CASE(rows, 3)   \
    WIDE_CASE(rows, 4)

WITH_AVX512 static void any_wide_tile(const product *t) {
    switch (t->m * 8 + t->n / PANEL) {
        WIDE_CASES(3)
        WIDE_CASES(4)
        WIDE_CASES(5)
        WIDE_CASES(6)
    }
}
#endif
