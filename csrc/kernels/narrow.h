/* Convolution with so few outputs in a group that most of a product's panel would be idle. A
 * group's outputs are a vector or two, and each weight is loaded once for several pixels. */
#pragma once
#include "gemm.h"

enum { NARROW_PIXELS = 8 };

typedef struct {
    int64_t pixels, pixels_per_task, groups, inputs, outputs; /* the last two are a group's */
    pixel_ending end;
    window window;
} narrow_params;

static effort narrow_prepare(const request *r, void *params) {
    narrow_params *p = params;
    const tensor *out = &r->operands[NARROW_OUT], *weights = &r->operands[NARROW_WEIGHTS];
    const window w = p->window = window_of(&r->operands[NARROW_X], r->sizes);
    p->end = pixel_ending_of(r->options, out, &r->operands[NARROW_RESIDUAL]);
    p->pixels = out->shape[0], p->groups = weights->shape[0];
    p->inputs = weights->shape[2], p->outputs = out->shape[1] / p->groups;
    p->pixels_per_task = round_up(ceil_div(TASK_WORK, LANES * w.channels * w.taps), NARROW_PIXELS);
    return (effort){ceil_div(p->pixels, p->pixels_per_task),
                    8 * NARROW_PIXELS * w.taps + 4 * (w.channels + LANES)};
}

/* A vector of a group's outputs, from `first` on. `taps` are those of NARROW_PIXELS windows, of
 * which `count` are wanted. */
INLINE void narrow_group(const narrow_params *p, const pixel_ending *e, char *const *operands,
                         const float **taps, int64_t pixel, int64_t count, int64_t group,
                         int64_t first) {
    const int64_t inputs = p->inputs, tap_count = p->window.taps;
    const float *weight = (const float *)operands[NARROW_WEIGHTS] +
                          group * tap_count * inputs * NARROW_OUTPUTS + first;
    vf sums[NARROW_PIXELS] = {0};
    for (int64_t t = 0; t < tap_count; t++) {
        const float *x[NARROW_PIXELS];
        UNROLL
        for (int i = 0; i < NARROW_PIXELS; i++) x[i] = taps[i * tap_count + t];
        for (int64_t c = group * inputs; c < (group + 1) * inputs; c++, weight += NARROW_OUTPUTS) {
            UNROLL
            for (int i = 0; i < NARROW_PIXELS; i++)
                sums[i] = madd(splat(x[i][c]), load(weight), sums[i]);
        }
    }
    store_ended(e, pixel, group * p->outputs + first, sums, NARROW_PIXELS, count,
                p->outputs - first);
}

static void narrow_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const narrow_params *p = params;
    const window *w = &p->window;
    const pixel_ending e = for_task(p->end, operands);
    const char **taps = (const char **)worker->scratch;
    float *zeros = (float *)(taps + NARROW_PIXELS * w->taps);
    fill(zeros, 0, w->channels);
    int64_t pixel = task * p->pixels_per_task, end = least(pixel + p->pixels_per_task, p->pixels);
    for (place at = place_of(w, pixel); pixel < end; pixel += NARROW_PIXELS) {
        for (int i = 0; i < NARROW_PIXELS; i++) { /* past the end, the last pixel repeats */
            find_taps(w, at, operands[NARROW_X], 4, (const char *)zeros, taps + i * w->taps);
            if (pixel + i + 1 < end) advance(w, &at);
        }
        for (int64_t group = 0; group < p->groups; group++)
            for (int64_t first = 0; first < p->outputs; first += LANES)
                narrow_group(p, &e, operands, (const float **)taps, pixel, end - pixel, group,
                             first);
        activate_pixels(&e, pixel, least(NARROW_PIXELS, end - pixel), 0, p->groups * p->outputs);
    }
}

static const kernel narrow_kernel = {narrow_prepare, narrow_task, sizeof(narrow_params)};
