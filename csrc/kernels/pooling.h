/* Pooling and depthwise convolution, which take each channel by itself. */
#pragma once
#include "endings.h"
#include "windows.h"

/* The pixels of a row that a sliding kernel sums at once. It divides the usual sizes of images, and
 * leaves AVX2 registers for a row of the widest filter. */
enum { RUN = 7, WIDEST_FILTER = 7 };

typedef struct window_params window_params;
typedef void (*window_routine)(const window_params *, char *const *, int64_t, int64_t, char *);

struct window_params {
    int64_t pixels, pixels_per_task;
    int count_padding, in_type;
    window_routine routine; /* for the pixels [first, end) */
    pixel_ending end;
    window window;
};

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
INLINE void window_channels(const window *w, const pixel_ending *e, const float *weight,
                            const char **taps, int64_t pixel, int64_t channel, float count,
                            const int opcode, const int type, const int vectors, int64_t n) {
    vf acc[4];
    UNROLLED (v, vectors) acc[v] = splat(opcode == OP_MAXIMUM ? -INFINITY : 0);
    for (int64_t t = 0; t < w->taps; t++)
        UNROLLED (v, vectors) {
            int64_t c = channel + v * LANES;
            vf x = load_as(type, taps[t], c, n);
            acc[v] = opcode == OP_MAXIMUM ? maximum(acc[v], x)
                     : opcode == OP_ADD ? acc[v] + x
                                        : madd(x, load_n(weight + t * w->channels + c, n), acc[v]);
        }
    UNROLLED (v, vectors) {
        vf y = opcode == OP_ADD ? acc[v] / count : acc[v];
        store_ended(e, pixel, channel + v * LANES, &y, 1, 1, n);
    }
}

/* Any window, a pixel at a time. */
INLINE void window_pixels(const window_params *p, char *const *operands, int64_t first, int64_t end,
                          char *scratch, const int opcode, const int type) {
    const pixel_ending e = for_task(p->end, operands);
    const window *w = &p->window;
    const float *weight = (const float *)operands[WINDOW_WEIGHTS];
    const char **taps = (const char **)scratch;
    char *padding = (char *)(taps + w->taps);
    const int64_t channels = w->channels;
    EACH_VECTOR(i, n, channels,
                store_as(type, padding, i, splat(opcode == OP_MAXIMUM ? -INFINITY : 0), n));
    place at = place_of(w, first);
    for (int64_t pixel = first; pixel < end; pixel++, advance(w, &at)) {
        find_taps(w, at, operands[WINDOW_X], float_size(type), padding, taps);
        int64_t c = 0;
        float count = opcode == OP_ADD ? count_taps(w, at, p->count_padding) : 1;
        for (; c + 4 * LANES <= channels; c += 4 * LANES)
            window_channels(w, &e, weight, taps, pixel, c, count, opcode, type, 4, LANES);
        for (; c + LANES <= channels; c += LANES)
            window_channels(w, &e, weight, taps, pixel, c, count, opcode, type, 1, LANES);
        if (c < channels)
            window_channels(w, &e, weight, taps, pixel, c, count, opcode, type, 1,
                            (channels - c) & (LANES - 1));
    }
    activate_pixels(&e, first, end - first, 0, channels);
}

#define ANY_WINDOW(name, opcode)                                                                \
    static void name(const window_params *p, char *const *operands, int64_t first, int64_t end, \
                     char *scratch) {                                                           \
        WITH_FLOAT(type, p->in_type,                                                            \
                   window_pixels(p, operands, first, end, scratch, opcode, type));              \
    }
ANY_WINDOW(any_maxima, OP_MAXIMUM)
ANY_WINDOW(any_means, OP_ADD)
ANY_WINDOW(any_depthwise, OP_MULTIPLY)

/* A vector of channels of RUN pixels, whose windows start at column `left`. Each item is loaded
 * once for all the windows that hold it. `rows` are the filter's, and null in the padding. */
INLINE void slide_filter(const window *w, const char *const *rows, const float *weight,
                         int64_t left, int64_t channel, vf *sums, const int width, const int stride,
                         const int type, const int at_edge) {
    const int64_t step = w->step[3], channels = w->channels,
                  row_count = w->kernel[0] * w->kernel[1];
    const uint64_t size = w->size[2];
    UNROLLED (i, RUN) sums[i] = splat(0);
    for (int64_t r = 0; r < row_count; r++, weight += width * channels) {
        vf filter[WIDEST_FILTER];
        UNROLLED (k, width) filter[k] = load(weight + k * channels);
        if (!rows[r]) { /* as elsewhere, an infinite weight makes NaN of the padding */
            vf nothing = splat(0);
            UNROLLED (k, width) nothing = madd(splat(0), filter[k], nothing);
            UNROLLED (i, RUN) sums[i] += nothing;
            continue;
        }
        int64_t at = left * step + channel;
        _Pragma("GCC unroll 32") for (int j = 0; j < (RUN - 1) * stride + width; j++, at += step) {
            vf x = at_edge && (uint64_t)(left + j) >= size ? splat(0)
                                                           : load_as(type, rows[r], at, LANES);
            UNROLLED (i, RUN)
                if (j >= i * stride && j < i * stride + width)
                    sums[i] = madd(x, filter[j - i * stride], sums[i]);
        }
    }
}

/* The usual filters, along rows. The last vector of channels may overlap the one before. */
INLINE void slide_rows(const window_params *p, char *const *operands, int64_t first, int64_t end,
                       char *scratch, const int width, const int stride, const int type) {
    const pixel_ending e = for_task(p->end, operands);
    const window *w = &p->window;
    const float *weight = (const float *)operands[WINDOW_WEIGHTS];
    const char **rows = (const char **)scratch;
    const int64_t channels = w->channels;
    place at = place_of(w, first);
    for (int64_t pixel = first, count; pixel < end; pixel += count, advance(w, &at)) {
        if (!at.x || pixel == first) find_rows(w, at, operands[WINDOW_X], float_size(type), rows);
        count = least(RUN, least(w->out[2] - at.x, end - pixel));
        const int64_t left = at.x * stride - w->before[2];
        const int at_edge = left < 0 || left + (RUN - 1) * stride + width > w->size[2];
        for (int64_t next = 0; next < channels; next += LANES) {
            const int64_t c = least(next, channels - LANES);
            vf sums[RUN];
            if (at_edge) slide_filter(w, rows, weight + c, left, c, sums, width, stride, type, 1);
            else slide_filter(w, rows, weight + c, left, c, sums, width, stride, type, 0);
            store_ended(&e, pixel, c, sums, RUN, count, LANES);
        }
        activate_pixels(&e, pixel, count, 0, channels);
        at.x += count - 1;
    }
}

#define SLIDING(width, stride)                                                             \
    static void slide_##width##_by_##stride(const window_params *p, char *const *operands, \
                                            int64_t first, int64_t end, char *scratch) {   \
        WITH_FLOAT(type, p->in_type,                                                       \
                   slide_rows(p, operands, first, end, scratch, width, stride, type));     \
    }
SLIDING(3, 1)
SLIDING(3, 2)
SLIDING(5, 1)
SLIDING(5, 2)
SLIDING(7, 1)

/* `vectors` of adjacent pixels of a lone channel; only a lone one may be short, of n pixels. */
INLINE void filter_plane(const window *w, const char *const *rows, const float *weight,
                         int64_t left, float *out, const int vectors, int64_t n) {
    vf totals[4] = {0};
    for (int64_t r = 0; r < w->kernel[0] * w->kernel[1]; r++) {
        const float *x = (const float *)rows[r] + left;
        vf sums[4] = {0};
        for (int64_t k = 0; k < w->kernel[2]; k++, weight++, x += w->dilation[2])
            UNROLLED (v, vectors) sums[v] = madd(load_n(x + v * LANES, n), splat(*weight), sums[v]);
        UNROLLED (v, vectors) totals[v] += sums[v];
    }
    UNROLLED (v, vectors) store(out + v * LANES, totals[v]);
}

/* One channel of fp32 that meets no padding, with its pixels across the lanes. */
static void slide_plane(const window_params *p, char *const *operands, int64_t first, int64_t end,
                        char *scratch) {
    const pixel_ending e = for_task(p->end, operands);
    const window *w = &p->window;
    const float *weight = (const float *)operands[WINDOW_WEIGHTS];
    const char **rows = (const char **)scratch;
    float sums[4 * LANES];
    for (int64_t pixel = first, count; pixel < end; pixel += count) {
        const place at = place_of(w, pixel);
        find_rows(w, at, operands[WINDOW_X], 4, rows);
        count = least(4 * LANES, least(w->out[2] - at.x, end - pixel));
        if (count == 4 * LANES) filter_plane(w, rows, weight, at.x, sums, 4, LANES);
        else EACH_VECTOR(i, n, count, filter_plane(w, rows, weight, at.x + i, sums + i, 1, n));
        for (int64_t i = 0; i < count; i++) {
            vf y = splat(sums[i]);
            store_ended(&e, pixel + i, 0, &y, 1, 1, 1);
        }
    }
    activate_pixels(&e, first, end - first, 0, 1);
}

static window_routine sliding_routine(const window *w, int type) {
    static const window_routine routines[WIDEST_FILTER + 1][3] = {
        [3] = {NULL, slide_3_by_1, slide_3_by_2},
        [5] = {NULL, slide_5_by_1, slide_5_by_2},
        [7] = {NULL, slide_7_by_1}};
    if (w->channels == 1 && type == T_F32 && w->stride[2] == 1 && w->step[3] == 1 && !is_padded(w))
        return slide_plane;
    const int fits = w->channels >= LANES && w->out[2] > 2 && w->dilation[2] == 1 &&
                     w->kernel[2] <= WIDEST_FILTER && w->stride[2] <= 2;
    return fits ? routines[w->kernel[2]][w->stride[2]] : NULL;
}

static effort window_prepare(const request *r, void *params) {
    window_params *p = params;
    const window_options *options = r->options;
    const tensor *x = &r->operands[WINDOW_X], *out = &r->operands[WINDOW_OUT];
#ifdef AVX512
    if (x->shape[1] > 1 && x->shape[1] < LANES) /* its routine then has narrower vectors */
        return ops_avx2_kernels[K_WINDOW]->prepare(r, params);
#endif
    const window w = p->window = window_of(x, r->sizes);
    const int opcode = options->opcode;
    p->count_padding = options->count_padding, p->in_type = x->type;
    p->end = pixel_ending_of(&options->ending, out, &r->operands[WINDOW_RESIDUAL]);
    p->pixels = out->shape[0];
    p->pixels_per_task = ceil_div(4 * GRAIN, most(w.channels, 32) * w.taps);
    p->routine = opcode == OP_MAXIMUM ? any_maxima : opcode == OP_ADD ? any_means : any_depthwise;
    const window_routine sliding = opcode == OP_MULTIPLY ? sliding_routine(&w, x->type) : NULL;
    if (sliding) {
        const int64_t wanted = most(2 * p->pixels_per_task, w.channels == 1 ? 4 * LANES : 1);
        p->routine = sliding;
        p->pixels_per_task = round_up(wanted, w.out[2] <= 4 * most(wanted, RUN) ? w.out[2] : RUN);
    }
    return (effort){ceil_div(p->pixels, p->pixels_per_task), 8 * w.taps + 4 * w.channels};
}

static void window_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const window_params *p = params;
    const int64_t first = task * p->pixels_per_task;
    p->routine(p, operands, first, least(first + p->pixels_per_task, p->pixels), worker->scratch);
}

static const kernel window_kernel = {window_prepare, window_task, sizeof(window_params)};
