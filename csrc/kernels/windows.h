/* Sliding windows over channels-last arrays: what they read, pooling and depthwise convolution. */
#pragma once
#include "runs.h"

/* Windows on three axes of an array whose channels are adjacent. `step` holds its strides: from
 * image to image, and along each axis. A tap is a run of `channels` items. */
typedef struct {
    int64_t size[3], out[3], kernel[3], stride[3], dilation[3], before[3], after[3], step[4];
    int64_t taps, channels;
} window;

static window window_of(const tensor *x, const int64_t *sizes) {
    const geometry *g = (const geometry *)sizes;
    window w = {.step = {x->stride[0]}, .taps = 1, .channels = x->shape[1]};
    for (int i = 0; i < 3; i++) {
        w.size[i] = x->shape[2 + i], w.step[1 + i] = x->stride[2 + i];
        w.out[i] = g->out[i], w.stride[i] = g->stride[i], w.dilation[i] = g->dilation[i];
        w.before[i] = g->before[i], w.after[i] = g->after[i], w.taps *= w.kernel[i] = g->kernel[i];
    }
    return w;
}

/* If each window is just its pixel, and those are evenly spaced, how far apart they are. Else 0. */
static int64_t pointwise_pitch(const window *w, const tensor *x) {
    tensor pixels = *x;
    pixels.shape[1] = 1;
    walk rows = walk_of(&pixels, 0);
    int pointwise = w->taps == 1 && rows.ndim == 1;
    for (int i = 0; i < 3; i++) pointwise &= w->stride[i] == 1 && !w->before[i] && !w->after[i];
    return pointwise ? rows.stride[0] : 0;
}

/* How a kernel that works pixel by pixel ends: matrices for the result and the residual. */
typedef struct {
    ending ending;
    int out_type, residual_type;
    int64_t out_row, residual_row;
} pixel_ending;

static pixel_ending pixel_ending_of(const ending *e, const tensor *out, const tensor *residual) {
    return (pixel_ending){*e, out->type, residual->type, pitch(out, 2), pitch(residual, 2)};
}

typedef struct {
    int64_t pixels, pixels_per_task;
    int opcode, count_padding, in_type;
    pixel_ending end;
    window window;
} window_params;

typedef struct {
    int64_t image, z, y, x;
} place;

INLINE place place_of(const window *w, int64_t pixel) {
    int64_t row = pixel / w->out[2], plane = row / w->out[1];
    return (place){plane / w->out[0], plane % w->out[0], row % w->out[1], pixel % w->out[2]};
}

INLINE void advance(const window *w, place *p) {
    if (++p->x < w->out[2]) return;
    p->x = 0;
    if (++p->y < w->out[1]) return;
    p->y = 0;
    if (++p->z == w->out[0]) p->z = 0, p->image++;
}

#define EACH_TAP(axis, at, start)                                                                \
    for (int64_t at = (start) * w->stride[axis] - w->before[axis], left = w->kernel[axis]; left; \
         left--, at += w->dilation[axis])

/* Where each item of the window at `p` has its channels: in x, or in `padding`. */
INLINE void find_taps(const window *w, place p, const char *x, int64_t size, const char *padding,
                      const char **taps) {
    EACH_TAP (0, z, p.z)
        EACH_TAP (1, y, p.y) {
            int inside = (uint64_t)z < (uint64_t)w->size[0] && (uint64_t)y < (uint64_t)w->size[1];
            uint64_t width = inside ? w->size[2] : 0;
            int64_t row = inside ? p.image * w->step[0] + z * w->step[1] + y * w->step[2] : 0;
            EACH_TAP (2, at, p.x)
                *taps++ = (uint64_t)at < width ? x + (row + at * w->step[3]) * size : padding;
        }
}

INLINE void copy_run(int type, float *dst, const char *src, int64_t first, int64_t count) {
    EACH_VECTOR(i, n, count, store(dst + i, load_as(type, src, first + i, n)));
}

/* Items [first, first + count) of each pixel's window, as the rows of an fp32 matrix. Each row is
 * overrun by less than a vector. `taps` is working memory. */
static inline void gather_windows(const window *w, float *dst, int64_t ld, int type, const char *x,
                                  int64_t pixel, int64_t pixels, int64_t first, int64_t count,
                                  const char **taps) {
    int64_t first_tap = first / w->channels, skip = first % w->channels;
    for (place p = place_of(w, pixel); pixels--; advance(w, &p), dst += ld) {
        find_taps(w, p, x, float_size(type), NULL, taps);
        for (int64_t done = 0, tap = first_tap, from = skip, run; done < count;
             done += run, from = 0) {
            run = least(w->channels - from, count - done);
            const char *src = taps[tap++];
            if (!src) fill(dst + done, 0, run);
            else WITH_FLOAT(own, type, copy_run(own, dst + done, src, from, run));
        }
    }
}

/* Adds the bias and residual to n channels of one pixel, clamps them and stores them. */
INLINE void store_ended(const pixel_ending *e, char *out, const float *bias, const char *residual,
                        int64_t pixel, int64_t channel, vf y, int64_t n) {
    if (bias) y += load_n(bias + channel, n);
    if (residual) y += load_as(e->residual_type, residual, pixel * e->residual_row + channel, n);
    if (e->ending.clamp) y = below(splat(e->ending.high), above(splat(e->ending.low), y));
    store_as(e->out_type, out, pixel * e->out_row + channel, y, n);
}

/* How many items the window at `p` holds. What hangs past the declared padding never counts. */
static float count_taps(const window *w, place p, int with_padding) {
    int64_t start[] = {p.z, p.y, p.x}, total = 1;
    for (int axis = 0; axis < 3; axis++) {
        int64_t low = with_padding ? -w->before[axis] : 0, count = 0;
        int64_t high = w->size[axis] + (with_padding ? w->after[axis] : 0);
        EACH_TAP (axis, at, start[axis]) count += low <= at && at < high;
        total *= count;
    }
    return total;
}

/* `vectors` at once, so that their sums overlap; only a lone one may be short, of n channels. */
INLINE void window_channels(const window_params *p, const pixel_ending *e, char *const *operands,
                            const char **taps, int64_t pixel, int64_t channel, float count,
                            const int opcode, const int type, const int vectors, int64_t n) {
    const int64_t channels = p->window.channels;
    const float *weight = (const float *)operands[WINDOW_WEIGHTS];
    vf acc[4];
    UNROLL
    for (int v = 0; v < vectors; v++) acc[v] = splat(opcode == OP_MAXIMUM ? -INFINITY : 0);
    for (int64_t t = 0; t < p->window.taps; t++) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            int64_t c = channel + v * LANES;
            vf x = load_as(type, taps[t], c, n);
            acc[v] = opcode == OP_MAXIMUM ? maximum(acc[v], x)
                     : opcode == OP_ADD   ? acc[v] + x
                                          : madd(x, load_n(weight + t * channels + c, n), acc[v]);
        }
    }
    UNROLL
    for (int v = 0; v < vectors; v++)
        store_ended(e, operands[WINDOW_OUT], (const float *)operands[WINDOW_BIAS],
                    operands[WINDOW_RESIDUAL], pixel, channel + v * LANES,
                    opcode == OP_ADD ? acc[v] / count : acc[v], n);
}

INLINE void window_pixels(const window_params *p, char *const *shared, int64_t task, char *scratch,
                          const int opcode, const int type) {
    /* Copies, which the compiler knows that no store changes. */
    char *const operands[] = {shared[0], shared[1], shared[2], shared[3], shared[4]};
    const pixel_ending e = p->end;
    const window *w = &p->window;
    const char **taps = (const char **)scratch;
    char *padding = (char *)(taps + w->taps);
    const int64_t channels = w->channels, first = task * p->pixels_per_task;
    EACH_VECTOR(i, n, channels,
                store_as(type, padding, i, splat(opcode == OP_MAXIMUM ? -INFINITY : 0), n));
    place at = place_of(w, first);
    for (int64_t pixel = first; pixel < least(first + p->pixels_per_task, p->pixels); pixel++) {
        find_taps(w, at, operands[WINDOW_X], float_size(type), padding, taps);
        int64_t c = 0;
        float count = opcode == OP_ADD ? count_taps(w, at, p->count_padding) : 1;
        for (; c + 4 * LANES <= channels; c += 4 * LANES)
            window_channels(p, &e, operands, taps, pixel, c, count, opcode, type, 4, LANES);
        for (; c + LANES <= channels; c += LANES)
            window_channels(p, &e, operands, taps, pixel, c, count, opcode, type, 1, LANES);
        if (c < channels)
            window_channels(p, &e, operands, taps, pixel, c, count, opcode, type, 1,
                            (channels - c) & (LANES - 1));
        advance(w, &at);
    }
}

#define WINDOW_CASE(opcode)                                                          \
    case opcode:                                                                     \
        WITH_FLOAT(type, p->in_type,                                                 \
                   window_pixels(p, operands, task, worker->scratch, opcode, type)); \
        break;

static effort window_prepare(const request *r, void *params) {
    window_params *p = params;
    const window_options *options = r->options;
    const tensor *x = &r->operands[WINDOW_X], *out = &r->operands[WINDOW_OUT];
    const window w = p->window = window_of(x, r->sizes);
    p->opcode = options->opcode, p->count_padding = options->count_padding, p->in_type = x->type;
    p->end = pixel_ending_of(&options->ending, out, &r->operands[WINDOW_RESIDUAL]);
    p->pixels = out->shape[0],
    p->pixels_per_task = ceil_div(4 * GRAIN, most(w.channels, 32) * w.taps);
    return (effort){ceil_div(p->pixels, p->pixels_per_task), 8 * w.taps + 4 * w.channels};
}

static void window_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const window_params *p = params;
    switch (p->opcode) {
        WINDOW_CASE(OP_MAXIMUM)
        WINDOW_CASE(OP_ADD)
        WINDOW_CASE(OP_MULTIPLY)
    }
}

static const kernel window_kernel = {window_prepare, window_task, sizeof(window_params)};
