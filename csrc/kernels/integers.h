/* Products and convolutions of bytes, whose sums are exact. */
#pragma once
#include "requantise.h"
#include "windows.h"

/* Multiply-adds below which a second thread does not pay for waking it. */
enum { INTEGER_WORK = 1 << 19 };

typedef struct {
    int64_t m, n, k, panel_bytes, group_bytes, block_m, block_n, row_bytes;
    int64_t x_row; /* if the rows are x's pixels; and else 0, since they are windows */
    int x_type, in_place;
    integer_ending end;
    window window;
} integer_params;

static effort integer_prepare(const request *r, void *params) {
    integer_params *p = params;
    const tensor *x = &r->operands[INTEGER_X], *out = &r->operands[INTEGER_OUT];
    const tensor *panels = &r->operands[INTEGER_WEIGHTS];
    const int64_t groups = panels->shape[0];
    window *w = &p->window;
    *w = window_of(x, r->sizes), w->channels /= groups;
    p->end = integer_ending_of(r), p->x_type = x->type, p->x_row = pointwise_pitch(w, x);
    p->m = out->shape[0], p->n = out->shape[1] / groups, p->k = w->taps * w->channels;
    p->panel_bytes = panels->shape[2], p->group_bytes = panels->stride[0];
    p->in_place = p->x_row && x->type == SHIFTED && p->k % 8 == 0;
    /* An odd number of cache lines, so that a tile's rows do not compete for one set. */
    p->row_bytes = p->in_place ? p->x_row : round_up(p->k, 64) | 64;
    p->block_m = even(p->m, most(12, least(96, (1 << 18) / p->k)), 12);
    p->block_n = even(p->n, 512, SUMS_ROW);
    double work = (double)groups * most(p->m, 8) * p->n * p->k / INTEGER_WORK;
    int64_t wanted = r->threads > 1 ? fmin(8 * r->threads, work) : 1, tasks;
    while ((tasks = groups * ceil_div(p->m, p->block_m) * ceil_div(p->n, p->block_n)) < wanted) {
        if (p->block_m > 24 && (p->block_m > p->block_n / 2 || p->block_n == SUMS_ROW))
            p->block_m = even(p->m, p->block_m / 2, 12);
        else if (p->block_n == SUMS_ROW) break;
        else p->block_n = even(p->n, p->block_n / 2, SUMS_ROW);
    }
    return (effort){tasks, p->block_m * (4 * SUMS_ROW + 4 + (p->in_place ? 0 : p->row_bytes))};
}

/* A first layer's runs are so short that a call would cost more than the copy. */
INLINE void copy_bytes(char *dst, const char *src, int64_t count) {
    if (count < 8 || count > 32) memcpy(dst, src, count);
    else if (count <= 16) memcpy(dst, src, 8), memcpy(dst + count - 8, src + count - 8, 8);
    else memcpy(dst, src, 16), memcpy(dst + count - 16, src + count - 16, 16);
}

/* A pixel's window as one row. Padding is the zero point. */
INLINE void gather_bytes(const window *w, place at, const char *x, char *dst, int zero) {
    const int64_t first = at.x * w->stride[2] - w->before[2], run = w->kernel[2] * w->channels;
    const int whole = w->step[3] == w->channels && w->dilation[2] == 1 && first >= 0 &&
                      first + w->kernel[2] <= w->size[2];
    EACH_TAP (0, z, at.z)
        EACH_TAP (1, y, at.y) {
            int inside = (uint64_t)z < (uint64_t)w->size[0] && (uint64_t)y < (uint64_t)w->size[1];
            const char *row =
                x + (inside ? at.image * w->step[0] + z * w->step[1] + y * w->step[2] : 0);
            if (inside && whole) copy_bytes(dst, row + first * w->step[3], run), dst += run;
            else
                EACH_TAP (2, column, at.x) {
                    if (inside && (uint64_t)column < (uint64_t)w->size[2])
                        memcpy(dst, row + column * w->step[3], w->channels);
                    else memset(dst, zero, w->channels);
                    dst += w->channels;
                }
        }
}

/* m rows from `row` on, shifted, in `dst`. */
static void read_byte_rows(const integer_params *p, const char *x, int64_t row, int64_t m,
                           char *dst, int zero) {
    const window w = p->window; /* a copy, which the compiler knows that no store changes */
    const int64_t k = p->k, x_row = p->x_row, row_bytes = p->row_bytes;
    const int flips = p->x_type != SHIFTED;
    place at = place_of(&w, row);
    for (int64_t r = 0; r < m; r++, advance(&w, &at))
        if (x_row) copy_bytes(dst + r * row_bytes, x + (row + r) * x_row, k);
        else gather_bytes(&w, at, x, dst + r * row_bytes, zero);
    for (char *at = dst; flips && at < dst + m * row_bytes; at += VECTOR_BYTES)
        store(at, (vf)((vu)load_words(at) ^ 0x80808080));
}

static uint32_t sum_of_row(const char *row, int64_t k) {
    vi sums = {0};
    int64_t i = 0;
    for (; i + VECTOR_BYTES <= k; i += VECTOR_BYTES)
        sums = dot(0, sums, load_words(row + i), (vi){0} + 0x01010101);
    uint32_t total = 0;
    EACH_LANE (lane) total += sums[lane];
    for (; i < k; i++) total += SHIFTED == (int)T_U8 ? (uint8_t)row[i] : (int8_t)row[i];
    return total;
}

/* With x and w as they are multiplied, and their zero points moved with them, the sum of
 * (x - zx)(w - zw) is that of x w, less zx times w's sum, less zw times the sum of x - zx. */
static void integer_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const integer_params *p = params;
    const int64_t down = ceil_div(p->m, p->block_m), across = ceil_div(p->n, p->block_n);
    const int64_t group = task / (down * across), row = task / across % down * p->block_m;
    const int64_t first = task % across * p->block_n, end = least(first + p->block_n, p->n);
    const int64_t m = least(p->block_m, p->m - row);
    const int zero = zero_point(p->x_type, operands[INTEGER_X_ZERO]);
    const uint32_t x_zero = zero + (p->x_type == T_I8 ? 128 : 0) - SHIFT;
    const char *x = operands[INTEGER_X] + group * p->window.channels;
    int32_t *sums = (int32_t *)worker->scratch, start[SUMS_ROW];
    char *rows = (char *)(sums + p->block_m * SUMS_ROW);
    int32_t *row_sums = (int32_t *)(rows + (p->in_place ? 0 : p->block_m * p->row_bytes));

    byte_tile t = {.rows = p->in_place ? x + row * p->x_row : rows,
                   .sums = sums,
                   .row_bytes = p->row_bytes,
                   .panel_bytes = p->panel_bytes,
                   .octets = ceil_div(p->k, 8)};
    if (!p->in_place) read_byte_rows(p, x, row, m, rows, zero);
    if (!operands[INTEGER_W_ZERO]) row_sums = NULL;
    for (int64_t r = 0; row_sums && r < m; r++)
        row_sums[r] = sum_of_row(t.rows + r * t.row_bytes, p->k) - (uint32_t)p->k * x_zero;
    for (int64_t column = first; column < end; column += SUMS_ROW) {
        strip s = {row,     group * p->n + column, m, least(SUMS_ROW, end - column), sums, start,
                   row_sums};
        t.panel =
            operands[INTEGER_WEIGHTS] + group * p->group_bytes + column / PANEL * t.panel_bytes;
        for (int64_t i = 0; i < s.n; i += LANES) {
            const byte_panel *head = (const byte_panel *)(t.panel + i / PANEL * t.panel_bytes);
            store(start + i, (vf)((vu)load_words(head->sums + i % PANEL) * -x_zero));
        }
        sum_strip(t, m, ceil_div(s.n, PANEL));
        finish_strip(&p->end, operands, &s);
    }
    activate_sums(&p->end, operands[INTEGER_OUT], row, m, group * p->n + first, end - first);
}

static const kernel integer_kernel = {integer_prepare, integer_task, sizeof(integer_params)};
