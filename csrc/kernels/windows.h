/* Sliding windows over channels-last arrays, and what they read. */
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

static int is_padded(const window *w) {
    int padded = 0;
    for (int i = 0; i < 3; i++) padded |= w->before[i] || w->after[i];
    return padded;
}

/* If each window is just its pixel, and those are evenly spaced, how far apart they are. Else 0. */
static int64_t pointwise_pitch(const window *w, const tensor *x) {
    tensor pixels = *x;
    pixels.shape[1] = 1;
    walk rows = walk_of(&pixels, 0);
    int pointwise = w->taps == 1 && rows.ndim == 1 && !is_padded(w);
    for (int i = 0; i < 3; i++) pointwise &= w->stride[i] == 1;
    return pointwise ? rows.stride[0] : 0;
}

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

/* Where each row of the window at `p` begins in x, or null in the padding. */
INLINE void find_rows(const window *w, place p, const char *x, int64_t size, const char **rows) {
    EACH_TAP (0, z, p.z)
        EACH_TAP (1, y, p.y)
            *rows++ = (uint64_t)z < (uint64_t)w->size[0] && (uint64_t)y < (uint64_t)w->size[1]
                          ? x + (p.image * w->step[0] + z * w->step[1] + y * w->step[2]) * size
                          : NULL;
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
