/* What follows a kernel's sums: see `ending` in api.h. */
#pragma once
#include "loops.h"

INLINE vf clamped(float low, float high, vf y) { return below(splat(high), above(splat(low), y)); }

#define IN_PLACE(formula)              \
    EACH_VECTOR(i, n, count, {         \
        const vf x = load_n(y + i, n); \
        store_n(y + i, formula, n);    \
    })

static void activate_run(const ending *e, float *y, int64_t count) {
    const vf a = splat(e->constants[0]), b = splat(e->constants[1]);
    const vf scale = splat(e->scale), shift = splat(e->shift);
    if (e->activation == OP_HARD_SWISH) IN_PLACE(v_hard_swish(x, a, b));
    else if (e->activation == OP_LEAKY_RELU) IN_PLACE(v_leaky_relu(x, a));
    else if (e->activation) loops[T_F32][e->activation](y, y, y, y, count);
    if (e->rescales) IN_PLACE(x * scale + shift);
}

/* On rows of fp32 results that were just stored, and so are in the cache. */
static inline void activate(const ending *e, float *y, int64_t rows, int64_t count, int64_t pitch) {
    if (!e->activation && !e->rescales) return;
    if (pitch == count) count *= rows, rows = 1;
    for (int64_t r = 0; r < rows; r++) activate_run(e, y + r * pitch, count);
}

/* How a kernel that works pixel by pixel ends: matrices for the result and the residual. */
typedef struct {
    ending ending;
    int out_type, residual_type;
    int64_t out_row, residual_row;
    char *out; /* these are a task's, from `for_task` */
    const char *residual;
    const float *bias;
} pixel_ending;

static pixel_ending pixel_ending_of(const ending *e, const tensor *out, const tensor *residual) {
    return (pixel_ending){*e, out->type, residual->type, pitch(out, 2), pitch(residual, 2)};
}

_Static_assert((int)WINDOW_BIAS == NARROW_BIAS && (int)WINDOW_BIAS == WINOGRAD_BIAS &&
                   (int)WINDOW_RESIDUAL == NARROW_RESIDUAL &&
                   (int)WINDOW_RESIDUAL == WINOGRAD_RESIDUAL,
               "they share an ending");

/* A copy, which the compiler knows that no store changes. */
INLINE pixel_ending for_task(pixel_ending e, char *const *operands) {
    e.out = operands[WINDOW_OUT], e.residual = operands[WINDOW_RESIDUAL];
    e.bias = (const float *)operands[WINDOW_BIAS];
    return e;
}

/* Adds the bias and residual to n channels of `count` pixels in a row, clamps them and stores
 * them. `y` has `most` vectors, which is a constant. */
INLINE void store_ended(const pixel_ending *e, int64_t pixel, int64_t channel, vf *y,
                        const int most, int64_t count, int64_t n) {
#define EACH_PIXEL     \
    UNROLLED (i, most) \
        if (i < count)
    if (e->bias)
        UNROLLED (i, most) y[i] += load_n(e->bias + channel, n);
    if (e->residual)
        EACH_PIXEL y[i] +=
            load_as(e->residual_type, e->residual, (pixel + i) * e->residual_row + channel, n);
    if (e->ending.clamp)
        UNROLLED (i, most) y[i] = clamped(e->ending.low, e->ending.high, y[i]);
    if (e->out_type == T_F32) {
        EACH_PIXEL store_n((float *)e->out + (pixel + i) * e->out_row + channel, y[i], n);
    } else {
        EACH_PIXEL store_as(e->out_type, e->out, (pixel + i) * e->out_row + channel, y[i], n);
    }
#undef EACH_PIXEL
}

INLINE void activate_pixels(const pixel_ending *e, int64_t pixel, int64_t pixels, int64_t channel,
                            int64_t channels) {
    activate(&e->ending, (float *)e->out + pixel * e->out_row + channel, pixels, channels,
             e->out_row);
}
