/* Products of matrices, as they lie, with vectors: one pass over memory on the team that is already
 * awake, where BLAS would wake threads of its own to compete with it. */
#pragma once
#include "doubles.h"

enum { DOT_ROWS = 4, MIXED_ROWS = 8 };

/* A unit is a block of one matrix's rows. */
typedef struct {
    int64_t rows, cols, pitch, block, blocks, units, units_per_task;
    int type, mixes;
    walk stacks[3];
} matvec_params;

/* The hardware's own prefetching starts afresh at each page. */
INLINE void fetch_ahead(const void *at, int64_t row_bytes, int rows, int bytes) {
    UNROLL
    for (int r = 0; r < rows; r++)
        for (int line = 0; line < bytes; line += 64)
            __builtin_prefetch((const void *)((uintptr_t)at + r * row_bytes + line + 512));
}

/* `dot` gives the sum of each row times a vector. `mix` gives the sum of the rows, each times an
 * item of a vector. Rows go several at a time, which memory serves best. */
#define DEFINE_MATVEC(T, item, vector, lanes, load, store, madd, splat)                            \
    INLINE void dot_rows_##T(item *out, const item *m, const item *v, int64_t cols, int64_t pitch, \
                             const int rows) {                                                     \
        vector sums[DOT_ROWS][2] = {0};                                                            \
        int64_t i = 0;                                                                             \
        for (; i + 2 * lanes <= cols; i += 2 * lanes) {                                            \
            fetch_ahead(m + i, pitch * sizeof *m, rows, 2 * sizeof(vector));                       \
            UNROLL                                                                                 \
            for (int j = 0; j < 2 * rows; j++)                                                     \
                sums[j / 2][j % 2] = madd(load(m + j / 2 * pitch + i + j % 2 * lanes, lanes),      \
                                          load(v + i + j % 2 * lanes, lanes), sums[j / 2][j % 2]); \
        }                                                                                          \
        for (; i < cols; i += lanes) {                                                             \
            UNROLL                                                                                 \
            for (int r = 0; r < rows; r++)                                                         \
                sums[r][0] =                                                                       \
                    madd(load(m + r * pitch + i, cols - i), load(v + i, cols - i), sums[r][0]);    \
        }                                                                                          \
        UNROLL                                                                                     \
        for (int r = 0; r < rows; r++) out[r] = total_##T(sums[r][0] + sums[r][1]);                \
    }                                                                                              \
    static void dot_##T(item *out, const item *m, const item *v, int64_t rows, int64_t cols,       \
                        int64_t pitch) {                                                           \
        int64_t r = 0;                                                                             \
        for (; r + DOT_ROWS <= rows; r += DOT_ROWS)                                                \
            dot_rows_##T(out + r, m + r * pitch, v, cols, pitch, DOT_ROWS);                        \
        for (; r < rows; r++) dot_rows_##T(out + r, m + r * pitch, v, cols, pitch, 1);             \
    }                                                                                              \
    INLINE void mix_vector_##T(item *out, const item *m, const vector *weights, int64_t pitch,     \
                               const int rows, int64_t n) {                                        \
        fetch_ahead(m, pitch * sizeof *m, rows, sizeof(vector));                                   \
        vector sum = load(m, n) * weights[0];                                                      \
        UNROLL                                                                                     \
        for (int r = 1; r < rows; r++) sum = madd(load(m + r * pitch, n), weights[r], sum);        \
        store(out, load(out, n) + sum, n);                                                         \
    }                                                                                              \
    INLINE void mix_rows_##T(item *out, const item *m, const item *v, int64_t cols, int64_t pitch, \
                             const int rows) {                                                     \
        vector weights[MIXED_ROWS];                                                                \
        UNROLL                                                                                     \
        for (int r = 0; r < rows; r++) weights[r] = splat(v[r]);                                   \
        int64_t i = 0;                                                                             \
        for (; i + lanes <= cols; i += lanes)                                                      \
            mix_vector_##T(out + i, m + i, weights, pitch, rows, lanes);                           \
        if (i < cols) mix_vector_##T(out + i, m + i, weights, pitch, rows, cols - i);              \
    }                                                                                              \
    static void mix_##T(item *out, const item *m, const item *v, int64_t rows, int64_t cols,       \
                        int64_t pitch) {                                                           \
        int64_t r = 0;                                                                             \
        memset(out, 0, cols * sizeof *out);                                                        \
        for (; r + MIXED_ROWS <= rows; r += MIXED_ROWS)                                            \
            mix_rows_##T(out, m + r * pitch, v + r, cols, pitch, MIXED_ROWS);                      \
        for (; r < rows; r++) mix_rows_##T(out, m + r * pitch, v + r, cols, pitch, 1);             \
    }

INLINE float total_floats(vf x) { return fold(add, x)[0]; }
INLINE double total_doubles(vd x) {
    UNROLL
    for (int half = DOUBLE_LANES / 2; half; half /= 2)
        for (int i = 0; i < half; i++) x[i] += x[i + half];
    return x[0];
}

DEFINE_MATVEC(floats, float, vf, LANES, load_n, store_n, madd, splat)
DEFINE_MATVEC(doubles, double, vd, DOUBLE_LANES, load_doubles, store_doubles, d_madd, d_splat)

static effort matvec_prepare(const request *r, void *params) {
    matvec_params *p = params;
    const tensor *m = &r->operands[MATVEC_MATRIX];
    p->type = m->type, p->mixes = ((const matvec_options *)r->options)->mixes;
    p->rows = extent(m, 2), p->cols = extent(m, 1), p->pitch = pitch(m, 2);
    for (int i = 0; i < 3; i++) p->stacks[i] = walk_of(&r->operands[i], 2);
    p->blocks = p->mixes ? extent(&r->operands[MATVEC_OUT], 2)
                         : least(ceil_div(p->rows * p->cols, 2 * GRAIN), 16 * r->threads);
    p->block = round_up(ceil_div(p->rows, p->blocks), MIXED_ROWS);
    p->units = walk_length(p->stacks) * p->blocks;
    p->units_per_task = ceil_div(GRAIN, least(p->block, p->rows) * p->cols);
    return (effort){ceil_div(p->units, p->units_per_task), 0, item_count(m) / GRAIN};
}

static void matvec_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const matvec_params *p = params;
    int64_t end = least((task + 1) * p->units_per_task, p->units), size = p->type == T_F32 ? 4 : 8;
    for (int64_t unit = task * p->units_per_task; unit < end; unit++) {
        int64_t block = unit % p->blocks, first = least(block * p->block, p->rows);
        int64_t rows = least(p->block, p->rows - first), skips[3];
        skips[MATVEC_OUT] = p->mixes ? block * p->cols : first;
        skips[MATVEC_MATRIX] = rows ? first * p->pitch : 0, skips[MATVEC_VECTOR] = p->mixes * first;
        void *at[3];
        for (int i = 0; i < 3; i++)
            at[i] = operands[i] + (walk_offset(&p->stacks[i], unit / p->blocks) + skips[i]) * size;
        void *out = at[MATVEC_OUT], *m = at[MATVEC_MATRIX], *v = at[MATVEC_VECTOR];
        if (p->type == T_F32)
            (p->mixes ? mix_floats : dot_floats)(out, m, v, rows, p->cols, p->pitch);
        else (p->mixes ? mix_doubles : dot_doubles)(out, m, v, rows, p->cols, p->pitch);
    }
}

static const kernel matvec_kernel = {matvec_prepare, matvec_task, sizeof(matvec_params)};
