/* Elementwise work on integers and booleans: map.h's programs, run on int64 registers. Only the
 * store wraps to a narrower type, so a program is one NumPy operation and never a chain. */
#pragma once
#include "simd.h"

enum { INTEGER_BLOCK = 256 };

/* A tensor of any type, to be read as integers in C order. */
typedef struct {
    int type;
    int narrow; /* floats go through int32, as in NumPy's casts to anything but int64 */
    walk walk;
} integer_source;

static integer_source source_of(const tensor *t) {
    return (integer_source){t->type, 0, walk_of(t, 0)};
}

#define TRUNCATED(x) (in->narrow ? (int64_t)(int32_t)(x) : (int64_t)(x))
#define TRUNCATED_BF16(x) TRUNCATED(from_bf16(x))
#define READ_INTEGERS(type, item, convert)                                     \
    case type: {                                                               \
        const item *src = (const item *)base + offset;                         \
        if (stride == 1)                                                       \
            for (int64_t i = 0; i < n; i++) dst[i] = convert(src[i]);          \
        else                                                                   \
            for (int64_t i = 0; i < n; i++) dst[i] = convert(src[i * stride]); \
    } break;

static void read_integers(const integer_source *in, const char *base, int64_t start, int64_t count,
                          int64_t *restrict dst) {
    int64_t last = in->walk.ndim - 1, run = in->walk.shape[last], stride = in->walk.stride[last];
    for (int64_t n; count; start += n, dst += n, count -= n) {
        int64_t offset = walk_offset(&in->walk, start);
        n = least(run - start % run, count);
        switch (in->type) {
            READ_INTEGERS(T_BOOL, uint8_t, !!)
            READ_INTEGERS(T_U8, uint8_t, )
            READ_INTEGERS(T_I8, int8_t, )
            READ_INTEGERS(T_U16, uint16_t, )
            READ_INTEGERS(T_I16, int16_t, )
            READ_INTEGERS(T_I32, int32_t, )
            READ_INTEGERS(T_I64, int64_t, )
            READ_INTEGERS(T_F32, float, TRUNCATED)
            READ_INTEGERS(T_BF16, uint16_t, TRUNCATED_BF16)
            READ_INTEGERS(T_F64, double, TRUNCATED)
        }
    }
}

#define WRITE_INTEGERS(item, convert) \
    for (int64_t i = 0; i < count; i++) ((item *)base)[start + i] = convert(src[i])

/* Into a dense tensor. */
static void write_integers(int type, char *base, int64_t start, int64_t count,
                           const int64_t *restrict src) {
    if (type == T_BOOL) WRITE_INTEGERS(uint8_t, !!);
    else if (type == T_U8 || type == T_I8) WRITE_INTEGERS(uint8_t, );
    else if (type == T_U16 || type == T_I16) WRITE_INTEGERS(uint16_t, );
    else if (type == T_I32) WRITE_INTEGERS(uint32_t, );
    else if (type == T_I64) WRITE_INTEGERS(int64_t, );
    else WRITE_INTEGERS(double, );
}

/* The CPU traps on x / 0 and on INT64_MIN / -1, where NumPy gives 0 and wraps. */
INLINE int64_t truncated_remainder(int64_t x, int64_t y) { return y == 0 || y == -1 ? 0 : x % y; }
INLINE int64_t floored_remainder(int64_t x, int64_t y) {
    int64_t rest = truncated_remainder(x, y);
    return rest && (rest ^ y) < 0 ? rest + y : rest;
}
INLINE int64_t floored_quotient(int64_t x, int64_t y) {
    if (y == 0 || y == -1) return (uint64_t)x * y;
    return x / y - (x % y && (x ^ y) < 0);
}

#define INTEGER_CASE(opcode, formula)                                     \
    case opcode:                                                          \
        for (int64_t i = 0; i < count; i++) {                             \
            __attribute__((unused)) int64_t x = a[i], y = b[i], z = c[i]; \
            dst[i] = formula;                                             \
        }                                                                 \
        break;

static void apply_to_integers(int opcode, int64_t *dst, const int64_t *a, const int64_t *b,
                              const int64_t *c, int64_t count) {
    switch (opcode) {
        INTEGER_CASE(OP_NEGATE, -(uint64_t)x)
        INTEGER_CASE(OP_ABS, x < 0 ? -(uint64_t)x : (uint64_t)x)
        INTEGER_CASE(OP_ADD, (uint64_t)x + y)
        INTEGER_CASE(OP_SUBTRACT, (uint64_t)x - y)
        INTEGER_CASE(OP_MULTIPLY, (uint64_t)x * y)
        INTEGER_CASE(OP_FLOOR_DIVIDE, floored_quotient(x, y))
        INTEGER_CASE(OP_REMAINDER, floored_remainder(x, y))
        INTEGER_CASE(OP_FMOD, truncated_remainder(x, y))
        INTEGER_CASE(OP_MAXIMUM, most(x, y))
        INTEGER_CASE(OP_MINIMUM, least(x, y))
        INTEGER_CASE(OP_LESS, x < y)
        INTEGER_CASE(OP_LESS_EQUAL, x <= y)
        INTEGER_CASE(OP_EQUAL, x == y)
        INTEGER_CASE(OP_NOT_EQUAL, x != y)
        INTEGER_CASE(OP_SELECT, x ? y : z)
        INTEGER_CASE(OP_BITWISE_AND, x & y)
        INTEGER_CASE(OP_BITWISE_OR, x | y)
        INTEGER_CASE(OP_BITWISE_XOR, x ^ y)
    }
}

typedef struct {
    int64_t size;
    int inputs, type;
    const map_options *formula;
    integer_source input[];
} integers_params;

static effort integers_prepare(const request *r, void *params) {
    integers_params *p = params;
    const tensor *out = &r->operands[INTEGERS_OUT];
    p->size = item_count(out), p->type = out->type;
    p->formula = r->options, p->inputs = r->operand_count - INTEGERS_INPUTS;
    for (int i = 0; i < p->inputs; i++) {
        p->input[i] = source_of(&r->operands[INTEGERS_INPUTS + i]);
        p->input[i].narrow = out->itemsize < 8;
    }
    return (effort){ceil_div(p->size, GRAIN), 0};
}

static void integers_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const integers_params *p = params;
    const map_options *f = p->formula;
    int64_t registers[REGISTERS][INTEGER_BLOCK];
    int64_t first = task * GRAIN, end = least(first + GRAIN, p->size);
    for (const instruction *op = f->code; op < f->code + f->constants; op++)
        for (int64_t i = 0; i < least(INTEGER_BLOCK, end - first); i++)
            registers[op->dst][i] = op->value;
    for (int64_t start = first; start < end; start += INTEGER_BLOCK) {
        int64_t count = least(INTEGER_BLOCK, end - start);
        for (int i = 0; i < p->inputs; i++)
            read_integers(&p->input[i], operands[INTEGERS_INPUTS + i], start, count, registers[i]);
        for (const instruction *op = f->code + f->constants; op < f->code + f->length; op++)
            apply_to_integers(op->opcode, registers[op->dst], registers[op->a], registers[op->b],
                              registers[op->c], count);
        write_integers(p->type, operands[INTEGERS_OUT], start, count, registers[f->result]);
    }
}

static const kernel integers_kernel = {integers_prepare, integers_task, sizeof(integers_params),
                                       sizeof(integer_source)};
