/* 3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications. The points
 * 0, +-5/8, +-3/2 and infinity lose less accuracy than the usual integers. */
#pragma once
#include "gemm.h"

/* The outputs that are multiplied at a time. */
enum { COLUMNS = (LANES == PANEL ? WIDE_PANELS : 2) * PANEL };

/* There are m tiles and n output channels. */
typedef struct {
    int64_t m, n, height, width, block_m, block_n;
    int in_type, weight_type;
    pixel_ending end;
    window tiles;
} winograd_params;

#define NEAR 0.625f
#define FAR 1.5f

INLINE vf scaled_sum(float scale, vf x, vf y) { return madd(splat(scale), x, y); }

INLINE void to_points(const vf *d, float *out, int64_t stride) {
    const float near2 = NEAR * NEAR, far2 = FAR * FAR;
    vf even = scaled_sum(-far2, d[2], d[4]), odd = scaled_sum(-far2, d[1], d[3]);
    store(out + stride, scaled_sum(NEAR, odd, even));
    store(out + 2 * stride, scaled_sum(-NEAR, odd, even));
    even = scaled_sum(-near2, d[2], d[4]), odd = scaled_sum(-near2, d[1], d[3]);
    store(out + 3 * stride, scaled_sum(FAR, odd, even));
    store(out + 4 * stride, scaled_sum(-FAR, odd, even));
    store(out, scaled_sum(near2 * far2, d[0], scaled_sum(-near2 - far2, d[2], d[4])));
    store(out + 5 * stride, scaled_sum(near2 * far2, d[1], scaled_sum(-near2 - far2, d[3], d[5])));
}

INLINE void from_points(const float *m, int64_t in, vf *y, int64_t out) {
    vf near_sum = load(m + in) + load(m + 2 * in), near_gap = load(m + in) - load(m + 2 * in);
    vf far_sum = load(m + 3 * in) + load(m + 4 * in), far_gap = load(m + 3 * in) - load(m + 4 * in);
    y[0] = load(m) + near_sum + far_sum;
    y[out] = scaled_sum(NEAR, near_gap, far_gap * FAR);
    y[2 * out] = scaled_sum(NEAR * NEAR, near_sum, far_sum * (FAR * FAR));
    y[3 * out] = scaled_sum(NEAR * NEAR * NEAR, near_gap,
                            scaled_sum(FAR * FAR * FAR, far_gap, load(m + 5 * in)));
}

INLINE void transform_tile(const int type, const char **taps, int64_t channels, float *v,
                           int64_t stride) {
    for (int64_t next = 0; next < channels; next += LANES) {
        const int64_t c = least(next, channels - LANES); /* the last may overlap the one before */
        vf half[6][6], d[6];
        UNROLL
        for (int x = 0; x < 6; x++) {
            UNROLL
            for (int y = 0; y < 6; y++) d[y] = load_as(type, taps[6 * y + x], c, LANES);
            to_points(d, (float *)&half[0][x], 6 * LANES);
        }
        UNROLL
        for (int y = 0; y < 6; y++) to_points(half[y], v + 6 * y * stride + c, stride);
    }
}

/* The transforms smear a NaN or an infinity over its tile, so such a tile is summed term by term.
 */
static __attribute__((noinline)) void sum_tile(const winograd_params *p, const char **taps,
                                               const char *panels, int64_t column, vf *y) {
    int64_t channels = p->tiles.channels, size = float_size(p->weight_type);
    const char *w = panels + column / PANEL * 9 * channels * PANEL * size;
    for (int i = 0; i < 16; i++) y[i] = splat(0);
    for (int tap = 0; tap < 9; tap++)
        for (int64_t c = 0; c < channels; c++, w += PANEL * size) {
            vf weight = panel_vector(p->weight_type, w, column % PANEL / LANES);
            for (int i = 0; i < 16; i++) {
                const char *x = taps[(i / 4 + tap / 3) * 6 + i % 4 + tap % 3];
                y[i] = scaled_sum(load_as(p->in_type, x, c, 1)[0], weight, y[i]);
            }
        }
}

static void finish_tile(const winograd_params *p, char *const *operands, place at, const float *m,
                        int64_t stride, int64_t column, int64_t columns, const char *zeros) {
    const pixel_ending e = for_task(p->end, operands);
    const int64_t rows = least(4, p->height - 4 * at.y), cols = least(4, p->width - 4 * at.x);
    const int64_t down = p->width, corner = (at.image * p->height + 4 * at.y) * down + 4 * at.x;
    for (int64_t c = 0; c < columns; c += LANES) {
        vf half[4][6], y[16], total = {0};
        UNROLL
        for (int x = 0; x < 6; x++) from_points(m + x * stride + c, 6 * stride, &half[0][x], 6);
        UNROLL
        for (int r = 0; r < 4; r++) {
            from_points((float *)half[r], LANES, y + 4 * r, 1);
            total += (y[4 * r] + y[4 * r + 1]) + (y[4 * r + 2] + y[4 * r + 3]);
        }
        if (any(total - total != 0)) {
            const char *taps[36];
            find_taps(&p->tiles, at, operands[WINOGRAD_X], float_size(p->in_type), zeros, taps);
            vf exact[16]; /* so that y can stay in registers */
            sum_tile(p, taps, operands[WINOGRAD_PANELS], column + c, exact);
            UNROLLED (i, 16) y[i] = exact[i];
        }
        UNROLLED (r, 4)
            if (r < rows)
                store_ended(&e, corner + r * down, column + c, y + 4 * r, 4, cols,
                            LANES > 8 ? columns - c : LANES);
    }
    for (int64_t r = 0; r < rows; r++)
        activate_pixels(&e, corner + r * down, cols, column, columns);
}

static effort winograd_prepare(const request *r, void *params) {
    winograd_params *p = params;
    const tensor *x = &r->operands[WINOGRAD_X], *out = &r->operands[WINOGRAD_OUT];
    window *w = &p->tiles;
    *w = window_of(x, r->sizes);
    p->height = w->out[1], p->width = w->out[2];
    for (int i = 1; i < 3; i++)
        w->out[i] = ceil_div(w->out[i], 4), w->kernel[i] = 6, w->stride[i] = 4;
    p->m = x->shape[0] * w->out[1] * w->out[2], p->n = out->shape[1];
    p->in_type = x->type, p->weight_type = r->operands[WINOGRAD_PANELS].type;
    p->end = pixel_ending_of(r->options, out, &r->operands[WINOGRAD_RESIDUAL]);
    int64_t parts = ceil_div(p->m, w->channels > 64 ? (LANES == PANEL ? 36 : 24) : 18);
    /* Or else the threads share out the weights. */
    if (parts > 1 || p->n < r->threads * COLUMNS) parts = round_up(parts, r->threads);
    p->block_m = ceil_div(p->m, parts);
    p->block_n = even(p->n, ceil_div(p->n, ceil_div(r->threads, parts)), COLUMNS);
    int64_t floats = 36 * (p->block_m * (w->channels + COLUMNS) + 2 * PANEL) + w->channels;
    return (effort){ceil_div(p->m, p->block_m) * ceil_div(p->n, p->block_n), 4 * floats};
}

static void winograd_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const winograd_params *p = params;
    const window *w = &p->tiles;
    int64_t across = ceil_div(p->n, p->block_n), first = task / across * p->block_m;
    int64_t tiles = least(p->block_m, p->m - first), channels = w->channels;
    int64_t column = task % across * p->block_n, end = least(column + p->block_n, p->n);
    /* A line between points keeps all 36 out of one cache set. */
    int64_t v_stride = tiles * channels + PANEL;
    float *v = (float *)worker->scratch, *m = v + 36 * v_stride,
          *zeros = m + 36 * (tiles * COLUMNS + PANEL);
    fill(zeros, 0, channels);
    place at = place_of(w, first);
    for (int64_t t = 0; t < tiles; t++, advance(w, &at)) {
        const char *taps[36];
        find_taps(w, at, operands[WINOGRAD_X], float_size(p->in_type), (char *)zeros, taps);
        WITH_FLOAT(type, p->in_type,
                   transform_tile(type, taps, channels, v + t * channels, v_stride));
    }
    for (; column < end; column += COLUMNS) {
        const int64_t columns = least(COLUMNS, end - column);
        product block = {.m = tiles,
                         .n = round_up(columns, PANEL),
                         .k = channels,
                         .lda = channels,
                         .ldc = round_up(columns, PANEL),
                         .row_bytes = 4 * PANEL,
                         .panel_bytes = 4 * 36 * PANEL * channels,
                         .ahead = operands[WINOGRAD_POINTS] + 4 * 36 * channels * column};
        const int64_t m_stride = tiles * block.ldc + PANEL;
        for (int point = 0; point < 36; point++) {
            block.a = v + point * v_stride, block.c = m + point * m_stride;
            block.b = block.ahead, block.ahead += 4 * PANEL * channels;
            if (point == 35) block.ahead += (COLUMNS / PANEL - 1) * block.panel_bytes;
            multiply(&block, 0);
        }
        at = place_of(w, first);
        for (int64_t t = 0; t < tiles; t++, advance(w, &at))
            finish_tile(p, operands, at, m + t * block.ldc, m_stride, column, columns,
                        (char *)zeros);
    }
}

static const kernel winograd_kernel = {winograd_prepare, winograd_task, sizeof(winograd_params)};
