/* The steps of a recurrent layer. A crew takes some rows of the batch through all of them, in one
 * direction. Each of its threads has some of the units, whose weights stay in that core's cache. */
#pragma once
#include "gemm.h"

enum { RECURRENT_ROWS = 24, STRIP = WIDE_PANELS * PANEL, LEAST_SHARE_BYTES = 96 << 10 };

typedef struct {
    int64_t steps, batch, ways, size, gates, pitch, block, crews, hands;
    int weight_type, backwards;
} recurrence_params;

/* One thread's units, [first, end), of a crew's rows. States are shared, and the sums its own. */
typedef struct {
    int64_t rows, first, end, hands, meetings;
    atomic_llong *arrived;
    const char *panels;
    const float *shares[RECURRENT_ROWS], *bias, *peepholes;
    float *h, *next, *c, *sums;
    int reversed;
} cell;

static effort recurrence_prepare(const request *r, void *params) {
    recurrence_params *p = params;
    const int64_t *y = r->operands[RECURRENCE_Y].shape;
    const tensor *panels = &r->operands[RECURRENCE_PANELS];
    *p = (recurrence_params){
        y[0], y[1], y[2], y[3], panels->shape[1], extent(&r->operands[RECURRENCE_STATES], 1)};
    p->weight_type = panels->type,
    p->backwards = ((const recurrence_options *)r->options)->backwards;
    /* Few rows wait for the weights, so threads share those out, though they meet at each step. */
    int64_t each_way = ceil_div(r->threads, p->ways), blocks = ceil_div(p->batch, RECURRENT_ROWS);
    int64_t shares = item_count(panels) * panels->itemsize / p->ways / LEAST_SHARE_BYTES;
    p->hands = p->batch < 8 && p->steps > 2
                   ? most(1, least(least(shares, p->size / STRIP), r->threads / p->ways))
                   : 1;
    p->block = ceil_div(p->batch, p->hands > 1 ? 1 : round_up(blocks, each_way));
    p->crews = p->ways * ceil_div(p->batch, p->block);
    return (effort){p->crews * p->hands, 4 * p->gates * p->block * p->pitch,
                    .together = p->hands > 1};
}

static void meet(cell *s) {
    if (s->hands > 1) wait_for(s->arrived, 1, ++s->meetings * s->hands);
}

INLINE float *gate_sums(const recurrence_params *p, const cell *s, int gate, int64_t row) {
    return s->sums + (gate * s->rows + row) * p->pitch;
}

/* Every other step goes through the gates backwards, to begin with what is still in the cache. */
static void recur(const recurrence_params *p, const cell *s, const float *state, int first,
                  int end) {
    const int64_t row_bytes = PANEL * float_size(p->weight_type), padded = round_up(p->size, PANEL);
    for (int i = first; i < end; i++) {
        const int gate = s->reversed ? first + end - 1 - i : i;
        product block = {.m = s->rows,
                         .n = round_up(s->end - s->first, PANEL),
                         .k = p->size,
                         .a = state,
                         .lda = p->pitch,
                         .b = s->panels + (gate * padded + s->first) / PANEL * p->size * row_bytes,
                         .c = gate_sums(p, s, gate, 0) + s->first,
                         .ldc = p->pitch,
                         .row_bytes = row_bytes,
                         .panel_bytes = p->size * row_bytes,
                         .b_type = p->weight_type};
        multiply(&block, 0);
    }
}

#define SHARE(gate) load_n(s->shares[row] + (gate) * p->size + unit, n)
#define RECURRED(gate) load(gate_sums(p, s, gate, row) + unit)
#define TOTAL(gate) (SHARE(gate) + RECURRED(gate))
#define PEEPED(gate, peephole, c)                                                             \
    (s->peepholes ? TOTAL(gate) + load_n(s->peepholes + (peephole) * p->size + unit, n) * (c) \
                  : TOTAL(gate))
/* A row that has no shares is past its length, and stands still. */
#define EACH_UNIT(...)                                                 \
    for (int64_t row = 0; row < s->rows; row++)                        \
        if (s->shares[row])                                            \
    EACH_VECTOR(i, n, s->end - s->first, {                             \
        const int64_t unit = s->first + i, at = row * p->pitch + unit; \
        __VA_ARGS__;                                                   \
    })

static void lstm_step(const recurrence_params *p, cell *s) {
    recur(p, s, s->h, 0, 4);
    EACH_UNIT({
        vf c = load(s->c + at);
        c = v_sigmoid(PEEPED(1, 1, c)) * c + v_sigmoid(PEEPED(0, 0, c)) * v_tanh(TOTAL(2));
        store(s->c + at, c);
    });
    EACH_UNIT({
        vf c = load(s->c + at);
        store(s->next + at, v_sigmoid(PEEPED(3, 2, c)) * v_tanh(c));
    });
}

/* `c` holds what the reset gate lets through. */
static void gru_step(const recurrence_params *p, cell *s) {
    const int resets_last = s->bias != NULL;
    recur(p, s, s->h, 0, 2 + resets_last);
    EACH_UNIT({
        vf past = resets_last ? RECURRED(2) + load_n(s->bias + unit, n) : load(s->h + at);
        store(s->c + at, v_sigmoid(TOTAL(1)) * past);
    });
    if (!resets_last) meet(s), recur(p, s, s->c, 2, 3);
    EACH_UNIT({
        vf fresh = v_tanh(SHARE(2) + (resets_last ? load(s->c + at) : RECURRED(2)));
        vf keep = v_sigmoid(TOTAL(0));
        store(s->next + at, (1 - keep) * fresh + keep * load(s->h + at));
    });
}

static void plain_step(const recurrence_params *p, cell *s) {
    recur(p, s, s->h, 0, 1);
    EACH_UNIT(store(s->next + at, v_tanh(TOTAL(0))));
}

/* The thread's units of one row, or zeros where there is no source. */
static void copy_units(const cell *s, float *dst, const float *src) {
    if (src) memcpy(dst + s->first, src + s->first, 4 * (s->end - s->first));
    else fill(dst + s->first, 0, s->end - s->first);
}

static void walk_steps(const recurrence_params *p, float *const *arrays, cell *s, int64_t way,
                       int64_t top) {
    const int64_t *lengths = (const int64_t *)arrays[RECURRENCE_LENGTHS];
    const int64_t width = p->gates * p->size;
    for (int64_t trip = 0; trip < p->steps; trip++) {
        const int64_t step = way || p->backwards ? p->steps - 1 - trip : trip;
        const float *shares =
            arrays[RECURRENCE_SHARES] + ((way * p->steps + step) * p->batch + top) * width;
        for (int64_t r = 0; r < s->rows; r++)
            s->shares[r] = !lengths || step < lengths[top + r] ? shares + r * width : NULL;
        s->reversed = trip & 1;
        meet(s);
        (p->gates == 4 ? lstm_step : p->gates == 3 ? gru_step : plain_step)(p, s);
        float *y = arrays[RECURRENCE_Y] + ((step * p->batch + top) * p->ways + way) * p->size,
              *last = s->h;
        for (int64_t r = 0; r < s->rows; r++, y += p->ways * p->size) {
            copy_units(s, y, s->shares[r] ? s->next + r * p->pitch : NULL);
            if (!s->shares[r]) copy_units(s, s->next + r * p->pitch, s->h + r * p->pitch);
        }
        s->h = s->next, s->next = last;
    }
}

static void recurrence_task(const void *params, char *const *operands, int64_t task,
                            worker *worker) {
    const recurrence_params *p = params;
    float *const *arrays = (float *const *)operands;
    const int64_t crew = task % p->crews, hand = task / p->crews, size = p->size;
    const int64_t hands = worker->together ? p->hands : 1, strips = ceil_div(size, STRIP);
    if (hand >= hands) return;
    const int64_t way = crew % p->ways, top = crew / p->ways * p->block, row = way * p->batch + top;
    cell s = {least(p->block, p->batch - top), strips * hand / hands * STRIP,
              least(size, strips * (hand + 1) / hands * STRIP), hands};
    s.arrived = (atomic_llong *)operands[RECURRENCE_MEETINGS] + way * 8;
    s.panels = operands[RECURRENCE_PANELS] +
               way * p->gates * size * round_up(size, PANEL) * float_size(p->weight_type);
    if (arrays[RECURRENCE_BIAS]) s.bias = arrays[RECURRENCE_BIAS] + way * size;
    if (arrays[RECURRENCE_PEEPHOLES]) s.peepholes = arrays[RECURRENCE_PEEPHOLES] + way * 3 * size;
    s.h = arrays[RECURRENCE_STATES] + 3 * row * p->pitch, s.sums = (float *)worker->scratch;
    s.next = s.h + s.rows * p->pitch, s.c = s.next + s.rows * p->pitch;
    const float *h = arrays[RECURRENCE_FIRST_H], *c = arrays[RECURRENCE_FIRST_C];
    for (int64_t r = 0; r < s.rows; r++) {
        if (h) copy_units(&s, s.h + r * p->pitch, h + (row + r) * size);
        if (c) copy_units(&s, s.c + r * p->pitch, c + (row + r) * size);
    }
    walk_steps(p, arrays, &s, way, top);
    for (int64_t r = 0; r < s.rows; r++) {
        copy_units(&s, arrays[RECURRENCE_H] + (row + r) * size, s.h + r * p->pitch);
        if (p->gates == 4)
            copy_units(&s, arrays[RECURRENCE_C] + (row + r) * size, s.c + r * p->pitch);
    }
}

static const kernel recurrence_kernel = {recurrence_prepare, recurrence_task,
                                         sizeof(recurrence_params)};
