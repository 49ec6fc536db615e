/* Windows on each channel of bytes by itself: exact depthwise convolution, and maxima. */
#pragma once
#include "requantise.h"
#include "windows.h"

typedef struct {
    int64_t pixels, pixels_per_task, slots; /* slots: the taps, made up to an even number */
    int x_type;
    integer_ending end;
    window window;
} byte_window_params;

_Static_assert((int)BYTE_WINDOW_RESIDUAL == INTEGER_RESIDUAL, "they share an ending");

/* Scratch holds the sums, then where each tap is, both with a row for padding; then the padding. */
static effort byte_window_prepare(const request *r, void *params) {
    byte_window_params *p = params;
    const window w = p->window = window_of(&r->operands[INTEGER_X], r->sizes);
    p->end = integer_ending_of(r), p->x_type = r->operands[INTEGER_X].type;
    p->pixels = r->operands[INTEGER_OUT].shape[0], p->slots = round_up(w.taps, 2);
    p->pixels_per_task =
        even(p->pixels, least(64, ceil_div(16 * GRAIN, most(w.channels, 32) * w.taps)), 1);
    const int64_t rows = p->pixels_per_task + 1;
    return (effort){ceil_div(p->pixels, p->pixels_per_task),
                    rows * (4 * SUMS_ROW + 8 * p->slots) + w.channels};
}

INLINE void depthwise_sums(const byte_window_params *p, const char **taps, const float *weights,
                           int64_t column, int32_t *sums, const int type, const int vectors,
                           int64_t n) {
    vi total[4] = {{0}};
    const int64_t channels = p->window.channels, slots = p->slots;
    for (int64_t t = 0; t < slots; t += 2, weights += channels)
        UNROLLED (v, vectors)
            total[v] += half_products(
                load_pairs(type, taps[t] + column, taps[t + 1] + column, v, vectors, n),
                (vs)load_n(weights + column + v * LANES, n));
    UNROLLED (v, vectors) store(sums + v * LANES, (vf)total[v]);
}

/* The strip's rows, and one more. */
INLINE void depthwise_strip(const byte_window_params *p, const char **taps, const float *weights,
                            const strip s, int32_t *sums, const int type) {
    for (int64_t r = 0; r <= s.m; r++, taps += p->slots, sums += SUMS_ROW) {
        int64_t i = 0;
        for (; i + 4 * LANES <= s.n; i += 4 * LANES)
            depthwise_sums(p, taps, weights, s.column + i, sums + i, type, 4, LANES);
        EACH_VECTOR(j, n, s.n - i,
                    depthwise_sums(p, taps, weights, s.column + i + j, sums + i + j, type, 1, n));
    }
}

#define LARGEST_BYTES(name, item)                                                              \
    static void name(item *dst, const char **taps, int64_t count, int64_t channels) {          \
        memcpy(dst, taps[0], channels);                                                        \
        for (int64_t t = 1; t < count; t++) {                                                  \
            const item *src = (const item *)taps[t];                                           \
            INDEPENDENT                                                                        \
            for (int64_t c = 0; c < channels; c++) dst[c] = src[c] > dst[c] ? src[c] : dst[c]; \
        }                                                                                      \
    }
LARGEST_BYTES(largest_unsigned, uint8_t)
LARGEST_BYTES(largest_signed, int8_t)

/* Whether neither this window nor the one before it meets the padding at the ends of its rows. */
INLINE int slides_inside(const window *w, int64_t x) {
    const int64_t first = x * w->stride[2] - w->before[2];
    return x && first >= w->stride[2] && first + (w->kernel[2] - 1) * w->dilation[2] < w->size[2];
}

static void byte_window_task(const void *params, char *const *operands, int64_t task,
                             worker *worker) {
    /* A copy, which the compiler knows that no store changes. */
    const byte_window_params copy = *(const byte_window_params *)params, *p = &copy;
    const window *w = &p->window;
    const float *weights = (const float *)operands[INTEGER_WEIGHTS]; /* only their bits matter */
    const int64_t row = task * p->pixels_per_task, m = least(p->pixels_per_task, p->pixels - row);
    const int is_signed = p->x_type == T_I8;
    int32_t *sums = (int32_t *)worker->scratch, *start = sums + m * SUMS_ROW;
    const char **taps = (const char **)(start + SUMS_ROW);
    const int filler = weights ? zero_point(p->x_type, operands[INTEGER_X_ZERO]) : 128 * is_signed;
    const char *padding = memset(taps + (m + 1) * p->slots, filler, w->channels);
    for (int64_t t = 0; t < (m + 1) * p->slots; t++) taps[t] = padding;
    place at = place_of(w, row);
    for (int64_t r = 0; r < m; r++, advance(w, &at)) {
        void *out = operands[INTEGER_OUT] + (row + r) * p->end.out_row;
        const char **own = taps + r * p->slots;
        if (r && slides_inside(w, at.x))
            for (int64_t t = 0; t < p->slots; t++) {
                const char *last = own[t - p->slots];
                own[t] = last + (last == padding ? 0 : w->stride[2] * w->step[3]);
            }
        else find_taps(w, at, operands[INTEGER_X], 1, padding, own);
        if (!weights && is_signed) largest_signed(out, own, w->taps, w->channels);
        else if (!weights) largest_unsigned(out, own, w->taps, w->channels);
    }
    const integer_ending *end = &((const byte_window_params *)params)->end;
    for (int64_t column = 0; weights && column < w->channels; column += SUMS_ROW) {
        strip s = {row, column, m, least(SUMS_ROW, w->channels - column), sums, start};
        if (is_signed) depthwise_strip(p, taps, weights, s, sums, T_I8);
        else depthwise_strip(p, taps, weights, s, sums, T_U8);
        /* A window of nothing but padding sums to what the zero point adds. */
        for (int64_t i = 0; i < s.n; i += LANES) store(start + i, (vf) - (vu)load_words(start + i));
        finish_strip(end, operands, &s);
    }
    activate_sums(end, operands[INTEGER_OUT], row, m, 0, w->channels);
}

static const kernel byte_window_kernel = {byte_window_prepare, byte_window_task,
                                          sizeof(byte_window_params)};
