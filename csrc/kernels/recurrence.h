/* The steps of a recurrent layer. A task takes some rows of the batch through all of them, in one
 * direction, so its state and the weights stay in its core's caches. */
#pragma once
#include "gemm.h"

enum { RECURRENT_ROWS = 24 };

typedef struct {
    int64_t steps, ways, batch, size, gates, block, pitch;
    int weight_type;
    recurrence_options options;
} recurrence_params;

/* One task's rows, `pitch` apart. Their sums are a matrix of those for each gate. */
typedef struct {
    int64_t rows;
    const char *panels;
    const float *shares[RECURRENT_ROWS], *bias, *peepholes;
    float *h, *c, *sums;
} cell;

static effort recurrence_prepare(const request *r, void *params) {
    recurrence_params *p = params;
    const int64_t *y = r->operands[RECURRENCE_Y].shape;
    const tensor *panels = &r->operands[RECURRENCE_PANELS];
    p->options = *(const recurrence_options *)r->options;
    p->steps = y[0], p->batch = y[1], p->ways = y[2], p->size = y[3];
    p->gates = panels->shape[1], p->weight_type = panels->type;
    p->pitch = round_up(p->size, PANEL) + PANEL;
    int64_t parts = round_up(ceil_div(p->batch, RECURRENT_ROWS), ceil_div(r->threads, p->ways));
    p->block = ceil_div(p->batch, parts);
    return (effort){p->ways * ceil_div(p->batch, p->block),
                    4 * (p->gates + 2) * p->block * p->pitch};
}

INLINE float *gate_sums(const recurrence_params *p, const cell *s, int gate, int64_t row) {
    return s->sums + (gate * s->rows + row) * p->pitch;
}

static void recur(const recurrence_params *p, const cell *s, const float *state, int gate) {
    const int64_t row_bytes = PANEL * float_size(p->weight_type), n = p->pitch - PANEL;
    product block = {.m = s->rows,
                     .n = n,
                     .k = p->size,
                     .a = state,
                     .lda = p->pitch,
                     .b = s->panels + gate * n / PANEL * p->size * row_bytes,
                     .c = gate_sums(p, s, gate, 0),
                     .ldc = p->pitch,
                     .row_bytes = row_bytes,
                     .panel_bytes = p->size * row_bytes,
                     .b_type = p->weight_type};
    multiply(&block, 0);
}

#define SHARE(gate) load_n(s->shares[row] + (gate) * p->size + i, n)
#define RECURRED(gate) load(gate_sums(p, s, gate, row) + i)
#define TOTAL(gate) (SHARE(gate) + RECURRED(gate))
#define PEEPED(gate, peephole, c)                                                          \
    (s->peepholes ? TOTAL(gate) + load_n(s->peepholes + (peephole) * p->size + i, n) * (c) \
                  : TOTAL(gate))
/* A row that has no shares is past its length, and stands still. */
#define EACH_UNIT(...)                          \
    for (int64_t row = 0; row < s->rows; row++) \
        if (s->shares[row])                     \
    EACH_VECTOR(i, n, p->size, {                \
        const int64_t at = row * p->pitch + i;  \
        __VA_ARGS__;                            \
    })

static void lstm_step(const recurrence_params *p, const cell *s) {
    for (int gate = 0; gate < 4; gate++) recur(p, s, s->h, gate);
    EACH_UNIT({
        vf c = load(s->c + at);
        c = v_sigmoid(PEEPED(1, 1, c)) * c + v_sigmoid(PEEPED(0, 0, c)) * v_tanh(TOTAL(2));
        store(s->c + at, c);
    });
    EACH_UNIT({
        vf c = load(s->c + at);
        store(s->h + at, v_sigmoid(PEEPED(3, 2, c)) * v_tanh(c));
    });
}

/* `c` holds what the reset gate lets through. */
static void gru_step(const recurrence_params *p, const cell *s) {
    const int resets_last = s->bias != NULL;
    for (int gate = 0; gate < 2 + resets_last; gate++) recur(p, s, s->h, gate);
    EACH_UNIT({
        vf past = resets_last ? RECURRED(2) + load_n(s->bias + i, n) : load(s->h + at);
        store(s->c + at, v_sigmoid(TOTAL(1)) * past);
    });
    if (!resets_last) recur(p, s, s->c, 2);
    EACH_UNIT({
        vf fresh = v_tanh(SHARE(2) + (resets_last ? load(s->c + at) : RECURRED(2)));
        vf keep = v_sigmoid(TOTAL(0));
        store(s->h + at, (1 - keep) * fresh + keep * load(s->h + at));
    });
}

static void plain_step(const recurrence_params *p, const cell *s) {
    recur(p, s, s->h, 0);
    EACH_UNIT(store(s->h + at, v_tanh(TOTAL(0))));
}

static void copy_rows(float *dst, int64_t dst_row, const float *src, int64_t src_row, int64_t rows,
                      int64_t size) {
    for (int64_t r = 0; r < rows; r++) memcpy(dst + r * dst_row, src + r * src_row, 4 * size);
}

static void recurrence_task(const void *params, char *const *operands, int64_t task,
                            worker *worker) {
    const recurrence_params *p = params;
    float *const *arrays = (float *const *)operands;
    const int64_t way = task % p->ways, first = task / p->ways * p->block, size = p->size;
    const int64_t *lengths = (const int64_t *)operands[RECURRENCE_LENGTHS];
    const int64_t state = (way * p->batch + first) * size, width = p->gates * size;
    cell s = {least(p->block, p->batch - first)};
    s.panels =
        operands[RECURRENCE_PANELS] + way * width * (p->pitch - PANEL) * float_size(p->weight_type);
    if (arrays[RECURRENCE_BIAS]) s.bias = arrays[RECURRENCE_BIAS] + way * size;
    if (arrays[RECURRENCE_PEEPHOLES]) s.peepholes = arrays[RECURRENCE_PEEPHOLES] + way * 3 * size;
    s.h = memset(worker->scratch, 0, 8 * s.rows * p->pitch);
    s.c = s.h + s.rows * p->pitch, s.sums = s.c + s.rows * p->pitch;
    if (arrays[RECURRENCE_FIRST_H])
        copy_rows(s.h, p->pitch, arrays[RECURRENCE_FIRST_H] + state, size, s.rows, size);
    if (arrays[RECURRENCE_FIRST_C])
        copy_rows(s.c, p->pitch, arrays[RECURRENCE_FIRST_C] + state, size, s.rows, size);
    for (int64_t trip = 0; trip < p->steps; trip++) {
        const int64_t step = way || p->options.backwards ? p->steps - 1 - trip : trip;
        const float *shares =
            arrays[RECURRENCE_SHARES] + ((way * p->steps + step) * p->batch + first) * width;
        for (int64_t r = 0; r < s.rows; r++)
            s.shares[r] = !lengths || step < lengths[first + r] ? shares + r * width : NULL;
        (p->gates == 4 ? lstm_step : p->gates == 3 ? gru_step : plain_step)(p, &s);
        float *y = arrays[RECURRENCE_Y] + ((step * p->batch + first) * p->ways + way) * size;
        for (int64_t r = 0; r < s.rows; r++, y += p->ways * size)
            if (s.shares[r]) memcpy(y, s.h + r * p->pitch, 4 * size);
            else fill(y, 0, size);
    }
    copy_rows(arrays[RECURRENCE_H] + state, size, s.h, p->pitch, s.rows, size);
    if (arrays[RECURRENCE_C])
        copy_rows(arrays[RECURRENCE_C] + state, size, s.c, p->pitch, s.rows, size);
}

static const kernel recurrence_kernel = {recurrence_prepare, recurrence_task,
                                         sizeof(recurrence_params)};
