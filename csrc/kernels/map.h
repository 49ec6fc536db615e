/* Elementwise work: a small register machine that runs a formula on one cache-sized tile at a
 * time, so that a chain of operations, its casts, its broadcasts and the reduction that ends it
 * pass over memory once. */
#pragma once
#include "folds.h"
#include "tiling.h"

enum { SMALLEST_REGISTER = 2048, LARGEST_REGISTER = 16384, ALL_REGISTERS = 24 << 10 };
enum { TASK_BYTES = 192 << 10, STREAM_BYTES = 8 << 20, STRIP_BYTES = 512, SUBTOTAL_TILES = 32 };

typedef struct {
    const map_options *formula;
    int count, streams;
    int64_t strip, register_bytes, tasks, parts, part_bytes;
    tiling tiling;
    tiled_operand operand[];
} map_params;

#define MOVE_ITEMS(item)                                                                    \
    if (dst_col == sizeof(item) && !src_col)                                                \
        for (int64_t r = 0; r < rows; r++) {                                                \
            item x = *(const item *)(src + r * src_row), *to = (item *)(dst + r * dst_row); \
            for (int64_t i = 0; i < cols; i++) to[i] = x;                                   \
        }                                                                                   \
    else                                                                                    \
        for (int64_t r = 0; r < rows; r++) {                                                \
            const char *from = src + r * src_row;                                           \
            char *to = dst + r * dst_row;                                                   \
            _Pragma("GCC unroll 4") for (int64_t i = 0; i < cols;                           \
                                         i++, from += src_col, to += dst_col) *             \
                (item *)to = *(const item *)from;                                           \
        }                                                                                   \
    break;

/* Copies a tile into a register or out of one. Distances are in bytes. */
static void move(char *dst, int64_t dst_row, int64_t dst_col, const char *src, int64_t src_row,
                 int64_t src_col, int64_t rows, int64_t cols, int itemsize) {
    if (cols < 8 && rows > cols) { /* the longer loop goes inside */
        move(dst, dst_col, dst_row, src, src_col, src_row, cols, rows, itemsize);
    } else if (dst_col == itemsize && src_col == itemsize) {
        for (int64_t r = 0; r < rows; r++)
            memmove(dst + r * dst_row, src + r * src_row, cols * itemsize);
    } else {
        switch (itemsize) {
            case 1: MOVE_ITEMS(uint8_t)
            case 2: MOVE_ITEMS(uint16_t)
            case 4: MOVE_ITEMS(uint32_t)
            case 8: MOVE_ITEMS(uint64_t)
            default: MOVE_ITEMS(sixteen_bytes)
        }
    }
}

static void fill_items(char *dst, const void *item, int64_t count, int itemsize) {
    move(dst, 0, itemsize, item, 0, 0, 1, count, itemsize);
}

static int cost_of(const instruction *op) {
    return op->opcode == OP_UFUNC ? 8 : op->opcode >= OP_DIVIDE ? 6 : 1;
}

static effort map_prepare(const request *r, void *params) {
    map_params *p = params;
    const map_options *f = p->formula = r->options;
    const tiling *t = &p->tiling;
    p->count = r->operand_count;
    /* As large as leaves them all in the first-level cache. */
    int steps = f->length - f->constants, busy = f->registers + (f->reduction && steps);
    int64_t room = LARGEST_REGISTER;
    while (room > SMALLEST_REGISTER && room * busy > ALL_REGISTERS) room /= 2;
    cut_into_tiles(r, room / f->widest, &p->tiling, p->operand);
    int64_t size = item_count(r->operands), cost = 0, streamed = 0, calls_numpy = 0;
    for (const tiled_operand *o = p->operand; o < p->operand + p->count; o++)
        cost += o->in_place || !o->col ? 1 : 3, streamed += o->in_place * o->itemsize;
    for (const instruction *op = f->code + f->constants; op < f->code + f->length; op++)
        cost += cost_of(op), calls_numpy |= op->opcode == OP_UFUNC;
    p->streams = steps > 1 && size >= STREAM_BYTES / most(streamed, 1);
    p->strip = (p->streams && !calls_numpy ? STRIP_BYTES : room) / f->widest;
    /* Not a whole number of pages, or loads would wait for stores to other registers. */
    p->register_bytes = round_up(t->rows * t->pitch * f->widest, 64) + 64;
    p->parts = f->reduction ? r->sizes[0] : 1;
    p->part_bytes = f->reduction ? r->sizes[1] * p->operand[MAP_OUT].itemsize : 0;
    /* Long tasks for long arrays: each start costs the hardware prefetcher its stream. */
    int64_t grains = size / most(1, TASK_BYTES / (f->widest * cost));
    int64_t wanted = least(grains, most(4 * r->threads, size / (4 * GRAIN)));
    p->tasks = most(1, least(wanted, t->units * p->parts));
    return (effort){p->tasks, (f->registers + 3) * p->register_bytes, grains};
}

/* One task's registers, and what each holds for the tile in hand. */
typedef struct {
    const map_params *params;
    char *registers;
    const char *value[REGISTERS], *gathered[MAX_OPERANDS];
    int64_t gathered_count[MAX_OPERANDS];
    uint8_t uniform[REGISTERS]; /* whether its items are all the same */
} machine;

INLINE char *register_at(const machine *m, int number) {
    return m->registers + number * m->params->register_bytes;
}

static void start(machine *m, const map_params *p, char *scratch) {
    const map_options *f = p->formula;
    const tiling *t = &p->tiling;
    m->params = p, m->registers = scratch;
    for (int i = 0; i < f->registers; i++) m->value[i] = register_at(m, i), m->uniform[i] = 0;
    for (const instruction *op = f->code; op < f->code + f->constants; op++) {
        fill_items(register_at(m, op->dst), op->data, t->rows * t->pitch, op->dst_bytes);
        m->uniform[op->dst] = 1;
    }
    for (int i = 0; i < p->count - MAP_INPUTS; i++) {
        const tiled_operand *in = &p->operand[MAP_INPUTS + i];
        m->gathered[i] = NULL, m->uniform[i] = !(in->row || in->col);
        /* Denormals that happened to lie in the gaps would be slow. */
        if (t->pitch > t->cols && !in->in_place) memset(register_at(m, i), 0, p->register_bytes);
    }
}

/* An input that repeats, such as a bias, is still in its register from the tile before. */
INLINE void read_tile(machine *m, const cursor *c, int64_t rows, int64_t cols) {
    const map_params *p = m->params;
    for (int i = 0; i < p->count - MAP_INPUTS; i++) {
        const tiled_operand *in = &p->operand[MAP_INPUTS + i];
        const char *at = c->at[MAP_INPUTS + i];
        m->value[i] = in->in_place ? at : register_at(m, i);
        if (in->in_place || (m->gathered[i] == at && m->gathered_count[i] >= rows * cols)) continue;
        move(register_at(m, i), p->tiling.pitch * in->itemsize, in->itemsize, at, in->row, in->col,
             rows, cols, in->itemsize);
        m->gathered[i] = at, m->gathered_count[i] = rows * cols;
    }
}

static void call_numpy(const instruction *op, const uint8_t *uniform, char *dst,
                       const char *const *src, intptr_t count) {
    char *args[4];
    intptr_t steps[4];
    for (int i = 0; i < op->arity; i++) /* NumPy has short cuts for a lone divisor or exponent */
        args[i] = (char *)src[i], steps[i] = uniform[op->source[i]] ? 0 : op->source_bytes[i];
    args[op->arity] = dst, steps[op->arity] = op->dst_bytes;
    ((void (*)(char **, const intptr_t *, const intptr_t *, void *))(uintptr_t)op->data[0])(
        args, &count, steps, (void *)(uintptr_t)op->data[1]);
}

/* With `adds`, the formula ends in a product, which is added to `out` instead of replacing it. */
INLINE void run_strip(machine *m, int64_t first, int64_t count, char *out, int adds) {
    const map_options *f = m->params->formula;
    const int inputs = m->params->count - MAP_INPUTS;
    for (const instruction *op = f->code + f->constants, *end = f->code + f->length; op < end;
         op++) {
        const char *src[3];
        UNROLL
        for (int i = 0; i < 3; i++)
            src[i] =
                m->value[op->source[i]] + (op->source[i] < inputs) * first * op->source_bytes[i];
        char *dst = op + 1 == end ? out + first * op->dst_bytes : register_at(m, op->dst);
        loop run = op->opcode == OP_CAST     ? casts[op->from][op->type]
                   : op->opcode == OP_SELECT ? selections[op->dst_bytes]
                                             : loops[op->type][op->opcode];
        if (adds && op + 1 == end)
            loops[op->type][OP_MULTIPLY_ADD](dst, src[0], src[1], dst, count);
        else if (run) run(dst, src[0], src[1], src[2], count);
        else call_numpy(op, m->uniform, dst, src, count);
    }
}

/* From memory, the whole formula goes over a few cache lines at a time while the next tile's are
 * fetched. Its streams then flow evenly, where one long loop for each operation would leave memory
 * idle during the others. Returns the result, which is at `out` unless it is a bare operand. */
INLINE const char *run_tile(machine *m, const cursor *c, int64_t count, char *out, int adds) {
    const map_params *p = m->params;
    const map_options *f = p->formula;
    const int inner = p->tiling.ndim - 1;
    for (int64_t first = 0; first < count; first += p->strip) {
        int64_t n = least(p->strip, count - first);
        for (int i = 0; p->streams && i < p->count; i++) {
            const tiled_operand *o = &p->operand[i];
            if (!o->in_place || !o->step[inner]) continue;
            uintptr_t next = (uintptr_t)c->at[i] + o->step[inner] + first * o->itemsize;
            for (int64_t line = 0; line < n * o->itemsize; line += 64)
                __builtin_prefetch((const void *)(next + line), 0, 2);
        }
        run_strip(m, first, n, out, adds);
    }
    return f->length > f->constants ? out : m->value[f->result];
}

static void map_tiles(machine *m, char *const *operands, int64_t first, int64_t end) {
    const map_params *p = m->params;
    const tiling *t = &p->tiling;
    const tiled_operand *out = &p->operand[MAP_OUT];
    char *spare = register_at(m, p->formula->registers);
    cursor c;
    seek(&c, t, p->operand, p->count, operands, first);
    for (int64_t number = first; number < end; number++, next_tile(&c, t, p->operand, p->count)) {
        int64_t rows = tile_rows(&c, t), cols = tile_cols(&c, t);
        read_tile(m, &c, rows, cols);
        const char *result =
            run_tile(m, &c, (rows - 1) * t->pitch + cols, out->in_place ? c.at[MAP_OUT] : spare, 0);
        if (result != c.at[MAP_OUT])
            move(c.at[MAP_OUT], out->row, out->col, result, t->pitch * out->itemsize, out->itemsize,
                 rows, cols, out->itemsize);
    }
}

/* Combines what is to be reduced within a tile, by way of the register `spare`, and stores it. */
static void fold_tile(const map_params *p, char *dst, const char *x, char *spare, char *zeros,
                      int64_t rows, int64_t cols) {
    const tiled_operand *out = &p->operand[MAP_OUT];
    const int opcode = p->formula->reduction, size = out->itemsize;
    int64_t pitch = p->tiling.pitch;
    while (!out->row && rows > 1) {
        int64_t half = rows / 2, kept = rows - half;
        if (x != spare && kept > half)
            memcpy(spare + half * pitch * size, x + half * pitch * size, cols * size);
        loops[out->type][opcode](spare, x, x + kept * pitch * size, x, (half - 1) * pitch + cols);
        x = spare, rows = kept;
    }
    if (!out->col) {
        folds[out->type][opcode](spare, x, rows, cols, pitch);
        x = spare, cols = pitch = 1;
    }
    if (zeros) { /* NumPy's sums start from 0, and so are never -0 */
        int64_t count = (rows - 1) * pitch + cols;
        loops[out->type][OP_ADD](spare, x, memset(zeros, 0, count * size), x, count);
        x = spare;
    }
    move(dst, out->row, out->col, x, pitch * size, size, rows, cols, size);
}

/* Tiles are combined item by item, and only then within themselves. Subtotals keep sums accurate.
 */
static void reduce_unit(machine *m, cursor *c, char *dst, int64_t tiles) {
    const map_params *p = m->params;
    const map_options *f = p->formula;
    const tiling *t = &p->tiling;
    const tiled_operand *out = &p->operand[MAP_OUT];
    const loop combine = loops[out->type][f->reduction];
    const int adds = f->reduction == OP_ADD && f->length > f->constants &&
                     f->code[f->length - 1].opcode == OP_MULTIPLY;
    char *spare = register_at(m, f->registers), *total = spare + p->register_bytes,
         *subtotal = tiles > SUBTOTAL_TILES ? total + p->register_bytes : total;
    int64_t rows = tile_rows(c, t), cols = tile_cols(c, t);
    if (tiles != 1) rows = out->row ? rows : t->rows, cols = out->col ? cols : t->cols;
    const int64_t full = (rows - 1) * t->pitch + cols;
    const char *result = total;
    if (tiles != 1) fill_items(total, &f->identity, full, out->itemsize);
    for (int64_t k = 0; k < tiles; k++, next_tile(c, t, p->operand, p->count)) {
        int64_t own_rows = tile_rows(c, t), own_cols = tile_cols(c, t);
        int64_t count = (own_rows - 1) * t->pitch + own_cols;
        read_tile(m, c, own_rows, own_cols);
        if (subtotal != total && k % SUBTOTAL_TILES == 0)
            fill_items(subtotal, &f->identity, full, out->itemsize);
        if (tiles == 1) result = run_tile(m, c, count, spare, 0);
        else if (adds) run_tile(m, c, count, subtotal, 1);
        else combine(subtotal, subtotal, run_tile(m, c, count, spare, 0), subtotal, count);
        if (subtotal != total && ((k + 1) % SUBTOTAL_TILES == 0 || k + 1 == tiles))
            combine(total, total, subtotal, total, full);
    }
    fold_tile(p, dst, result, spare, tiles == 1 && f->reduction == OP_ADD ? total : NULL, rows,
              cols);
}

static void reduce_units(machine *m, char *const *operands, int64_t first, int64_t end) {
    const map_params *p = m->params;
    const tiling *t = &p->tiling;
    cursor c;
    for (int64_t number = first; number < end; number++) {
        int64_t part = 0, from = 0, to = t->depth, unit = number;
        if (p->parts > 1) {
            part = number / t->units, unit = number % t->units;
            from = t->depth * part / p->parts, to = t->depth * (part + 1) / p->parts;
        }
        if (p->parts > 1 || number == first)
            seek(&c, t, p->operand, p->count, operands, unit * t->depth + from);
        reduce_unit(m, &c, c.at[MAP_OUT] + part * p->part_bytes, to - from);
    }
}

static void map_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const map_params *p = params;
    int64_t first = 0, end = p->tiling.units * p->parts;
    if (p->tasks > 1) {
        int64_t each = end / p->tasks, more = end % p->tasks;
        first = task * each + least(task, more), end = first + each + (task < more);
    }
    machine m;
    start(&m, p, worker->scratch);
    if (p->formula->reduction) reduce_units(&m, operands, first, end);
    else map_tiles(&m, operands, first, end);
}

static const kernel map_kernel = {map_prepare, map_task, sizeof(map_params), sizeof(tiled_operand)};
