/* Attention for a block of queries, with the scores never leaving the cache. */
#pragma once
#include "gemm.h"
#include "rows.h"

enum { ATTENTION_ROWS = 24, FEW_QUERIES = 3, KEY_BLOCK = 64 };

/* A task takes `block` queries of `group` heads that share their keys and values. */
typedef struct {
    int64_t queries, keys, depth, width, block, group, row[5], col[5];
    int type[5]; /* any float, but the mask is fp32 and the keys and values are alike */
    int packs;   /* whether there are enough queries to pay for laying the keys and values out */
    attention_options options;
    walk heads[5];
} attention_params;

/* Turns scores into weights. They are normalised here, or their mix of values could overflow. */
static void weigh(const attention_params *p, float *scores, const float *mask) {
    vf top = splat(-INFINITY), low = splat(INFINITY);
    EACH_VECTOR(i, n, p->keys, {
        vf x = load(scores + i) * p->options.scale;
        if (mask)
            x = p->options.replaces ? pick(load_n(mask + i, n) != 0, load_n(mask + i, n), x)
                                    : x + load_n(mask + i, n);
        low = below(n < LANES ? pick(first_lanes(n), x, low) : x, low);
        if (n < LANES) x = pick(first_lanes(n), x, splat(-INFINITY));
        store(scores + i, x);
        top = above(x, top);
    });
    top = fold(above, top);
    vf total = {0};
    if (any(low - top < (float)LEAST_NORMAL_POWER))
        for (int64_t i = 0; i < p->keys; i += LANES)
            total += stored(scores + i, exp_gradual(load(scores + i) - top), LANES);
    else
        for (int64_t i = 0; i < p->keys; i += LANES)
            total += stored(scores + i, exp_negative(load(scores + i) - top), LANES);
    float share = 1 / fold(add, total)[0];
    if (p->options.zero_nan && share != share) fill(scores, 0, p->keys);
    else
        for (int64_t i = 0; i < p->keys; i += LANES) store(scores + i, load(scores + i) * share);
}

INLINE int64_t row_offset(const attention_params *p, int operand, int64_t head, int64_t row) {
    return walk_offset(&p->heads[operand], head) + row * p->row[operand];
}

INLINE const void *row_of(const attention_params *p, char *const *operands, int operand,
                          int64_t head, int64_t row) {
    if (!operands[operand]) return NULL;
    return operands[operand] + row_offset(p, operand, head, row) * float_size(p->type[operand]);
}

static void write_mixed(const attention_params *p, char *out, int64_t head, int64_t row,
                        const float *mixed) {
    int64_t at = row_offset(p, ATTENTION_OUT, head, row);
    EACH_VECTOR(i, n, p->width, store_as(p->type[ATTENTION_OUT], out, at + i, load(mixed + i), n));
}

/* A query takes the keys' scale too, which spares a pass over them and leaves each term of a score
 * as it was. Returns whether it could: no item may leave the normal range by that. */
static int scale_query(const attention_params *p, float *dst, const void *q) {
    vi lost = {0};
    EACH_VECTOR(d, n, p->depth, {
        vf own = load_as(p->type[ATTENTION_Q], q, d, n) * p->options.q_scale;
        vf size = magnitude(stored(dst + d, own * p->options.k_scale, LANES));
        lost |= (own != 0) & ~((size >= 0x1p-126f) & (size < INFINITY));
    });
    return p->options.k_scale == 1 || !any(lost);
}

/* The scores of a query that could not. */
static void score_as_written(const attention_params *p, char *const *operands, int64_t head,
                             int64_t row, float *scores) {
    const void *q = row_of(p, operands, ATTENTION_Q, head, row);
    const void *k = row_of(p, operands, ATTENTION_K, head, 0);
    for (int64_t j = 0; j < p->keys; j++) {
        double sum = 0;
        for (int64_t d = 0; d < p->depth; d++) {
            int64_t at = d * p->row[ATTENTION_K] + j * p->col[ATTENTION_K];
            float key = load_as(p->type[ATTENTION_K], k, at, 1)[0] * p->options.k_scale;
            sum += (double)(load_as(p->type[ATTENTION_Q], q, d, 1)[0] * p->options.q_scale) * key;
        }
        scores[j] = (float)sum;
    }
}

/* A head's keys or values as fp32 panels. 16-bit items are packed into the second half as they
 * are, which T_F16 does, and widened from there. */
static void pack_head(const attention_params *p, float *dst, char *const *operands, int operand,
                      int64_t head, int64_t k, int64_t n) {
    const int type = p->type[operand];
    const int64_t count = k * round_up(n, PANEL);
    char *packed = (char *)dst + (type == T_F32 ? 0 : 2 * count);
    pack_block(type == T_F32 ? T_F32 : T_F16, packed, row_of(p, operands, operand, head, 0), k, n,
               p->row[operand], p->col[operand]);
    for (int64_t i = 0; type != T_F32 && i < count; i += LANES)
        store(dst + i, load_as(type, packed, i, LANES));
}

/* A thread's next task is the next head. Where heads are interleaved, each has short runs, which
 * the CPU does not fetch ahead by itself. */
INLINE void prefetch_head(const attention_params *p, char *const *operands, int64_t head,
                          int64_t first, int64_t count) {
    for (int i = ATTENTION_Q; i <= ATTENTION_V; i++) {
        const char *start = row_of(p, operands, i, head, 0);
        const int64_t size = float_size(p->type[i]), pitch = size * most(p->row[i], p->col[i]);
        for (int64_t r = first; r < first + count; r++)
            for (int64_t at = 0; at < size * p->depth; at += 64)
                __builtin_prefetch(start + r * pitch + at, 0, 2);
    }
}

static void attend_packed(const attention_params *p, char *const *operands, int64_t first_head,
                          int64_t first, int64_t end, float *scratch) {
    int64_t keys = round_up(p->keys, PANEL), width = round_up(p->width, PANEL);
    float *k = scratch, *v = k + keys * p->depth, *scores = v + width * p->keys;
    float *mixed = scores + ATTENTION_ROWS * (keys + PANEL), *q = mixed + ATTENTION_ROWS * width;
    const int64_t depth = round_up(p->depth, LANES);
    const int copies =
        p->options.q_scale != 1 || p->options.k_scale != 1 || p->type[ATTENTION_Q] != T_F32;
    int fits[ATTENTION_ROWS];
    pack_head(p, k, operands, ATTENTION_K, first_head, p->depth, p->keys);
    pack_head(p, v, operands, ATTENTION_V, first_head, p->keys, p->width);
    const int64_t heads = walk_length(&p->heads[ATTENTION_OUT]);
    int64_t step = even(end - first, ATTENTION_ROWS, 1);
    for (int64_t head = first_head; head < first_head + p->group; head++)
        for (int64_t row = first; row < end; row += step) {
            if (head + 1 < heads) prefetch_head(p, operands, head + 1, row, least(step, end - row));
            product s = {.m = least(step, end - row),
                         .n = keys,
                         .k = p->depth,
                         .b = (char *)k,
                         .a = row_of(p, operands, ATTENTION_Q, head, row),
                         .lda = p->row[ATTENTION_Q],
                         .c = scores,
                         .ldc = keys + PANEL,
                         .row_bytes = 4 * PANEL,
                         .panel_bytes = 4 * PANEL * p->depth};
            if (copies) {
                for (int64_t r = 0; r < s.m; r++)
                    fits[r] = scale_query(p, q + r * depth,
                                          row_of(p, operands, ATTENTION_Q, head, row + r));
                s.a = q, s.lda = depth;
            }
            multiply(&s, 0);
            const float *mask = row_of(p, operands, ATTENTION_MASK, head, row);
            for (int64_t r = 0; r < s.m; r++) {
                if (copies && !fits[r])
                    score_as_written(p, operands, head, row + r, scores + r * s.ldc);
                weigh(p, scores + r * s.ldc, mask ? mask + r * p->row[ATTENTION_MASK] : NULL);
            }
            product o = {.m = s.m,
                         .n = width,
                         .k = p->keys,
                         .a = scores,
                         .lda = s.ldc,
                         .b = (char *)v,
                         .c = mixed,
                         .ldc = width,
                         .row_bytes = 4 * PANEL,
                         .panel_bytes = 4 * PANEL * p->keys};
            const int direct = p->type[ATTENTION_OUT] == T_F32;
            if (direct) {
                o.c = (float *)row_of(p, operands, ATTENTION_OUT, head, row);
                o.n = p->width, o.ldc = p->row[ATTENTION_OUT];
            }
            multiply(&o, 0);
            for (int64_t r = 0; !direct && r < s.m; r++)
                write_mixed(p, operands[ATTENTION_OUT], head, row + r, mixed + r * width);
        }
}

/* The scores of one query against LANES keys; those past the last repeat it. */
INLINE vf score_keys(const attention_params *p, const float *q, const char *k, int64_t first,
                     const int type) {
    vf sums[LANES] = {0};
    const char *key[LANES];
    UNROLL
    EACH_LANE (i)
        key[i] = k + least(first + i, p->keys - 1) * p->col[ATTENTION_K] * float_size(type);
    EACH_VECTOR(d, n, p->depth, {
        vf query = load_n(q + d, n);
        UNROLL
        EACH_LANE (i) sums[i] = madd(query, load_as(type, key[i], d, n), sums[i]);
    });
    return lane_sums(sums);
}

/* Adds `count` weighted rows of v to `vectors` of sums; only a lone one may be short, of n items.
 */
INLINE void mix_values(float *mixed, const float *weights, const char *v, int64_t row,
                       int64_t count, const int vectors, int64_t n, const int type) {
    vf sums[8];
    UNROLL
    for (int i = 0; i < vectors; i++) sums[i] = load(mixed + i * LANES);
    for (int64_t j = 0; j < count; j++) {
        UNROLL
        for (int i = 0; i < vectors; i++)
            sums[i] = madd(splat(weights[j]), load_as(type, v, j * row + i * LANES, n), sums[i]);
    }
    UNROLL
    for (int i = 0; i < vectors; i++) store(mixed + i * LANES, sums[i]);
}

/* A decoder's step: each key and value is read from memory once, where it lies, for all rows. */
INLINE void attend_in_place(const attention_params *p, char *const *operands, int64_t head,
                            float *scratch, const int type) {
    const int64_t rows = p->group * p->queries, keys = round_up(p->keys, LANES);
    const int64_t width = round_up(p->width, LANES), down = p->row[ATTENTION_V];
    const char *k = row_of(p, operands, ATTENTION_K, head, 0);
    const char *v = row_of(p, operands, ATTENTION_V, head, 0);
    float *scores = scratch, *mixed = scores + rows * keys, *q = mixed + rows * width;
    const int64_t depth = round_up(p->depth, LANES), size = float_size(type);
    int fits[ATTENTION_ROWS];
    for (int64_t r = 0; r < rows; r++)
        fits[r] =
            scale_query(p, q + r * depth,
                        row_of(p, operands, ATTENTION_Q, head + r / p->queries, r % p->queries));
    for (int64_t j = 0; j < keys; j += LANES)
        for (int64_t r = 0; r < rows; r++)
            store(scores + r * keys + j, score_keys(p, q + r * depth, k, j, type));
    for (int64_t r = 0; r < rows; r++) {
        int64_t own = head + r / p->queries, row = r % p->queries;
        if (!fits[r]) score_as_written(p, operands, own, row, scores + r * keys);
        weigh(p, scores + r * keys, row_of(p, operands, ATTENTION_MASK, own, row));
    }
    fill(mixed, 0, rows * width);
    for (int64_t j = 0; j < p->keys; j += KEY_BLOCK)
        for (int64_t r = 0; r < rows; r++) {
            const float *weights = scores + r * keys + j;
            const char *values = v + j * down * size;
            int64_t count = least(KEY_BLOCK, p->keys - j), c = 0;
            for (; c + 8 * LANES <= p->width; c += 8 * LANES)
                mix_values(mixed + r * width + c, weights, values + c * size, down, count, 8, LANES,
                           type);
            for (; c + 2 * LANES <= p->width; c += 2 * LANES)
                mix_values(mixed + r * width + c, weights, values + c * size, down, count, 2, LANES,
                           type);
            EACH_VECTOR(i, n, p->width - c,
                        mix_values(mixed + r * width + c + i, weights, values + (c + i) * size,
                                   down, count, 1, n, type));
        }
    for (int64_t r = 0; r < rows; r++)
        write_mixed(p, operands[ATTENTION_OUT], head + r / p->queries, r % p->queries,
                    mixed + r * width);
}

static effort attention_prepare(const request *r, void *params) {
    attention_params *p = params;
    const tensor *out = &r->operands[ATTENTION_OUT], *k = &r->operands[ATTENTION_K];
    p->options = *(const attention_options *)r->options;
    p->queries = extent(out, 2), p->width = extent(out, 1);
    p->depth = extent(k, 2), p->keys = extent(k, 1);
    for (int i = 0; i < r->operand_count; i++) {
        const tensor *t = &r->operands[i];
        p->row[i] = pitch(t, 2), p->col[i] = pitch(t, 1), p->heads[i] = walk_of(t, 2);
        p->type[i] = t->type;
    }
    p->packs = p->queries > FEW_QUERIES || p->row[ATTENTION_K] != 1 || p->col[ATTENTION_V] != 1;
    int64_t heads = walk_length(&p->heads[ATTENTION_OUT]), wanted = (p->packs ? 4 : 1) * r->threads;
    int shared = out->ndim > 2 && !pitch(k, 3) && !pitch(&r->operands[ATTENTION_V], 3);
    int64_t sharing = shared ? extent(out, 3) : 1;
    p->group = least(least(sharing, ATTENTION_ROWS / FEW_QUERIES), most(heads / wanted, 1));
    while (sharing % p->group) p->group--;
    int64_t parts = least(ceil_div(wanted, heads), ceil_div(p->queries, 48));
    p->block = even(p->queries, ceil_div(p->queries, parts), 6);
    int64_t keys = p->keys + 2 * PANEL, width = p->width + PANEL;
    int64_t floats = ATTENTION_ROWS * (keys + width + round_up(p->depth, LANES)) +
                     p->packs * (keys * p->depth + width * p->keys);
    return (effort){
        heads / p->group * ceil_div(p->queries, p->block), 4 * floats,
        ceil_div(heads * p->queries * p->keys * p->depth, p->packs ? 4 * GRAIN : GRAIN / 2)};
}

static void attention_task(const void *params, char *const *operands, int64_t task,
                           worker *worker) {
    const attention_params *p = params;
    int64_t blocks = ceil_div(p->queries, p->block), head = task / blocks * p->group;
    int64_t first = task % blocks * p->block, end = least(first + p->block, p->queries);
    float *scratch = (float *)worker->scratch;
    if (p->packs) attend_packed(p, operands, head, first, end, scratch);
    else if (p->type[ATTENTION_K] == T_F32) attend_in_place(p, operands, head, scratch, T_F32);
    else if (p->type[ATTENTION_K] == T_F16) attend_in_place(p, operands, head, scratch, T_F16);
    else attend_in_place(p, operands, head, scratch, T_BF16);
}

static const kernel attention_kernel = {attention_prepare, attention_task,
                                        sizeof(attention_params)};
