/* The innermost loops of a product of bytes: a few rows of exact sums, held in registers. */
#pragma once
#include "bytes.h"

/* Sums are made a strip of columns at a time. */
enum { SUMS_ROW = 4 * PANEL };

typedef struct {
    const char *rows, *panel, *ahead; /* ahead: memory to prefetch meanwhile */
    int32_t *sums;                    /* its rows are SUMS_ROW apart */
    int64_t row_bytes, panel_bytes, octets, ahead_step;
} byte_tile;

#define EACH_SUM(r, v) \
    UNROLLED (r, rows) \
        UNROLLED (v, PANEL_VECTORS * panels)

INLINE vi quad_vector(const byte_tile *t, const char *quad, int v) {
    return load_words(quad + v / PANEL_VECTORS * t->panel_bytes + v % PANEL_VECTORS * VECTOR_BYTES);
}

INLINE void integer_tile(const byte_tile *t, const int rows, const int panels,
                         const int instruction) {
    const byte_panel *head = (const byte_panel *)t->panel;
    const char *w = t->panel + t->panel_bytes - t->octets * 2 * QUAD_BYTES, *ahead = t->ahead;
    const int64_t ld = t->row_bytes, ahead_step = t->ahead_step;
    int64_t i = 0;
    vi sums[6][SUMS_ROW / LANES];
    EACH_SUM (r, v) sums[r][v] = (vi){0};
#if SUMS_PAIRS
    for (; !instruction && i < head->fours; i++, w += 2 * QUAD_BYTES, ahead += ahead_step) {
        const char *x = t->rows + 8 * head->order[i];
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED (r, rows) {
            vi first = splat_word(x + r * ld), second = splat_word(x + r * ld + 4);
            UNROLLED (v, PANEL_VECTORS)
                sums[r][v] = settled(
                    sums[r][v] + widen_pairs(pair_sums(first, quad_vector(t, w, v)) +
                                             pair_sums(second, quad_vector(t, w + QUAD_BYTES, v))));
        }
    }
    for (; !instruction && i < head->twos; i++, ahead += ahead_step) {
        const char *x = t->rows + 8 * head->order[i];
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED (quad, 2) {
            EACH_SUM (r, v)
                sums[r][v] = settled(sums[r][v] + widen_pairs(pair_sums(splat_word(x + r * ld),
                                                                        quad_vector(t, w, v))));
            x += 4, w += QUAD_BYTES;
        }
    }
#endif
    for (; i < t->octets; i++, ahead += ahead_step) {
        const char *x = t->rows + 8 * (SUMS_PAIRS && !instruction ? head->order[i] : i);
        UNROLLED (j, panels) __builtin_prefetch(ahead + j * t->panel_bytes, 0, 2);
        UNROLLED (quad, 2) {
            EACH_SUM (r, v)
                sums[r][v] = settled(
                    dot(instruction, sums[r][v], splat_word(x + r * ld), quad_vector(t, w, v)));
            x += 4, w += QUAD_BYTES;
        }
    }
    int32_t *out = t->sums;
    EACH_SUM (r, v) store(out + r * SUMS_ROW + v * LANES, (vf)sums[r][v]);
}

/* As many as leave registers for the operands. */
INLINE int tile_height(int instruction) {
    return VECTOR_BYTES == 64 || (SUMS_PAIRS && instruction) ? 6 : 4;
}

/* `count` tiles, one below the other. */
INLINE void tile_run(byte_tile *shared, int64_t count, const int rows, const int panels,
                     const int instruction) {
    byte_tile t = *shared;
    for (; count; count--, t.rows += rows * t.row_bytes, t.sums += rows * SUMS_ROW) {
        integer_tile(&t, rows, panels, instruction);
        t.ahead += t.ahead_step * t.octets;
    }
    *shared = t;
}

#define TILE_CASE(rows)                                                                           \
    case rows:                                                                                    \
        if (!ops_dots && rows <= tile_height(0)) tile_run(t, count, rows, 1, 0);                  \
        else if (VECTOR_BYTES == 64 && panels > 1) tile_run(t, count, rows, SUMS_ROW / PANEL, 1); \
        else if (rows <= tile_height(1)) tile_run(t, count, rows, 1, 1);                          \
        break;

static
    __attribute__((noinline)) void any_tile_run(byte_tile *t, int64_t count, int rows, int panels) {
    switch (rows) {
        TILE_CASE(1)
        TILE_CASE(2)
        TILE_CASE(3)
        TILE_CASE(4)
        TILE_CASE(5)
        TILE_CASE(6)
    }
}

/* The sums of m rows with `panels` panels. While one is in use the next is prefetched. */
static void sum_strip(byte_tile t, int64_t m, int panels) {
    const int across = VECTOR_BYTES == 64 && ops_dots && panels == SUMS_ROW / PANEL ? panels : 1;
    const int64_t down = ceil_div(m, tile_height(ops_dots)), height = m / down, taller = m % down;
    t.ahead_step = ceil_div(2 * QUAD_BYTES, down);
    for (; panels; panels -= across, t.panel += across * t.panel_bytes, t.sums += across * PANEL) {
        byte_tile each = t;
        each.ahead = t.panel + across * t.panel_bytes;
        if (taller) any_tile_run(&each, taller, height + 1, across);
        any_tile_run(&each, down - taller, height, across);
    }
}
