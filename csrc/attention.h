/* Attention for one head and a block of queries, with the scores never leaving the cache. */
#pragma once
#include "gemm.h"
#include "rows.h"

/* Turns scores into unnormalised weights, and returns their sum. */
static float weigh(const attention_params *p, float *scores, const float *mask) {
    vf top = splat(-INFINITY);
    EACH_VECTOR(i, n, p->keys, {
        vf x = load(scores + i) * p->scale;
        if (mask) x = p->replaces ? pick(load_n(mask + i, n) != 0, load_n(mask + i, n), x) : x + load_n(mask + i, n);
        if (n < LANES) x = pick(first_lanes(n), x, splat(-INFINITY));
        store(scores + i, x);
        top = above(x, top);
    });
    top = fold(above, top);
    vf total = {0};
    for (int64_t i = 0; i < p->keys; i += LANES)
        total += stored(scores + i, exp_negative(load(scores + i) - top), LANES);
    return fold(add, total)[0];
}

static void attention_task(const void *params, char *const *operands, int64_t task, char *scratch) {
    const attention_params *p = params;
    int64_t blocks = ceil_div(p->queries, p->block), head = task / blocks;
    int64_t first = task % blocks * p->block, end = least(first + p->block, p->queries);
    int64_t keys = ceil_div(p->keys, PANEL) * PANEL, width = ceil_div(p->width, PANEL) * PANEL;
    float *at[5];
    for (int i = 0; i < 5; i++)
        at[i] = operands[i] ? (float *)operands[i] + walk_offset(&p->heads[i], head) : NULL;
    float *k = (float *)scratch, *v = k + keys * p->depth, *scores = v + width * p->keys;
    float *mixed = scores + ATTENTION_ROWS * (keys + PANEL), totals[ATTENTION_ROWS];
    pack_block(T_F32, (char *)k, (char *)at[2], p->depth, p->keys, p->row[2], p->col[2]);
    pack_block(T_F32, (char *)v, (char *)at[3], p->keys, p->width, p->row[3], p->col[3]);
    int64_t step = ceil_div(end - first, ceil_div(end - first, ATTENTION_ROWS));
    for (int64_t row = first; row < end; row += step) {
        product s = {.m = least(step, end - row), .n = keys, .k = p->depth, .b = (char *)k,
                     .a = at[1] + row * p->row[1], .lda = p->row[1], .c = scores, .ldc = keys + PANEL,
                     .row_bytes = 4 * PANEL, .panel_bytes = 4 * PANEL * p->depth};
        multiply(&s, 0);
        for (int64_t r = 0; r < s.m; r++) {
            totals[r] = weigh(p, scores + r * s.ldc, at[4] ? at[4] + (row + r) * p->row[4] : NULL);
            if (p->zero_nan && totals[r] != totals[r]) fill(scores + r * s.ldc, 0, keys), totals[r] = 1;
        }
        product o = {.m = s.m, .n = width, .k = p->keys, .a = scores, .lda = s.ldc, .b = (char *)v,
                     .c = mixed, .ldc = width, .row_bytes = 4 * PANEL,
                     .panel_bytes = 4 * PANEL * p->keys};
        multiply(&o, 0);
        for (int64_t r = 0; r < s.m; r++) {
            float scale = 1 / totals[r];
            EACH_VECTOR(i, n, p->width, store_as(p->out_type, operands[0],
                        at[0] - (float *)operands[0] + (row + r) * p->row[0] + i,
                        load(mixed + r * width + i) * scale, n));
        }
    }
}
