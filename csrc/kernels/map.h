/* Elementwise work: a small register machine that runs a formula on one cache-sized block at a
 * time, so that a chain of operations, its casts and its broadcasts pass over memory once. */
#pragma once
#include "functions.h"

INLINE vf truth(vi mask) { return (vf)(mask & 0x3f800000); }

enum { BLOCK = 512, STRIP = 8 * LANES };

typedef struct {
    int type, repeats; /* repeats: every block reads the same values */
    walk walk;
} map_operand;

typedef struct {
    int64_t size, block, task_size;
    int inputs;
    const map_options *formula;
    map_operand operand[];
} map_params;

#define ONE_VECTOR(formula, n)                                                 \
    {                                                                          \
        __attribute__((unused)) vf x = load_n(a + i, n), y = load_n(b + i, n), \
                                   z = load_n(c + i, n);                       \
        store_n(dst + i, formula, n);                                          \
    }
#define CASE(opcode, formula)                                                  \
    case opcode:                                                               \
        if (strip) {                                                           \
            UNROLL                                                             \
            for (int i = 0; i < STRIP; i += LANES) ONE_VECTOR(formula, LANES); \
        } else {                                                               \
            EACH_VECTOR(i, n, count, ONE_VECTOR(formula, n));                  \
        }                                                                      \
        break;

/* These two are too long to be worth unrolling. */
static __attribute__((noinline)) void sines(float *dst, const float *a, int64_t count, int cosine) {
    for (int64_t i = 0; i < count; i += LANES)
        store_n(dst + i, v_sine(load_n(a + i, count - i), cosine), count - i);
}

static __attribute__((noinline)) void powers(float *dst, const float *a, const float *b,
                                             int64_t count) {
    for (int64_t i = 0; i < count; i++) dst[i] = powf(a[i], b[i]);
}

INLINE void operate(int opcode, float *dst, const float *a, const float *b, const float *c,
                    int64_t count, const int strip) {
    switch (opcode) {
        CASE(OP_NEGATE, -x)
        CASE(OP_ABS, magnitude(x))
        CASE(OP_SQRT, root(x))
        CASE(OP_EXP, v_exp(x))
        CASE(OP_LOG, v_log(x))
        CASE(OP_TANH, v_tanh(x))
        CASE(OP_SIGMOID, v_sigmoid(x))
        CASE(OP_SOFTPLUS, v_softplus(x))
        CASE(OP_ERF, v_erf(x))
        CASE(OP_GELU, v_gelu(x))
        CASE(OP_GELU_TANH, v_gelu_tanh(x))
        CASE(OP_SILU, v_silu(x))
        CASE(OP_RELU, above(splat(0), x) + 0.0f)
        CASE(OP_EXPM1, v_expm1(x))
        CASE(OP_ROUND_BF16, (vf)(bf16_bits(x) & 0xffff0000))
        CASE(OP_RINT, v_rint(x))
        CASE(OP_FLOOR, v_floor(x))
        CASE(OP_CEIL, -v_floor(-x))
        CASE(OP_ADD, x + y)
        CASE(OP_SUBTRACT, x - y)
        CASE(OP_MULTIPLY, x * y)
        CASE(OP_DIVIDE, x / y)
        CASE(OP_MAXIMUM, maximum(x, y))
        CASE(OP_MINIMUM, minimum(x, y))
        CASE(OP_LESS, truth(x < y))
        CASE(OP_LESS_EQUAL, truth(x <= y))
        CASE(OP_EQUAL, truth(x == y))
        CASE(OP_NOT_EQUAL, truth(x != y))
        CASE(OP_SELECT, pick(x != 0, y, z))
        CASE(OP_ADD_ADD, x + y + z)
        CASE(OP_ADD_SUBTRACT, x + y - z)
        CASE(OP_ADD_MULTIPLY, (x + y) * z)
        CASE(OP_SUBTRACT_ADD, x - y + z)
        CASE(OP_SUBTRACT_SUBTRACT, x - y - z)
        CASE(OP_SUBTRACT_MULTIPLY, (x - y) * z)
        CASE(OP_SUBTRACT_DIVIDE, (x - y) / z)
        CASE(OP_MULTIPLY_ADD, x * y + z)
        CASE(OP_MULTIPLY_SUBTRACT, x * y - z)
        CASE(OP_MULTIPLY_MULTIPLY, x * y * z)
        CASE(OP_MULTIPLY_DEDUCT, z - x * y)
        case OP_SIN: sines(dst, a, count, 0); break;
        case OP_COS: sines(dst, a, count, 1); break;
        case OP_POWER: powers(dst, a, b, count); break;
    }
}

static void apply(int opcode, float *dst, const float *a, const float *b, const float *c,
                  int64_t count) {
    operate(opcode, dst, a, b, c, count, 0);
}

typedef struct {
    int opcode;
    float *dst;
    const float *a, *b, *c;
} action;

/* The whole formula on a few cache lines at a time. Its streams then flow evenly, where one long
 * loop for each action would leave memory idle during the others. `streams` ends with null. */
static void run_actions(const action *first, const action *end, int64_t count,
                        const float **streams) {
    int64_t i = 0;
    for (; end - first > 1 && i + STRIP <= count; i += STRIP) {
        for (const float **stream = streams; *stream; stream++) {
            UNROLL
            for (int line = 0; line < STRIP; line += 16)
                __builtin_prefetch(*stream + i + BLOCK + line, 0, 2);
        }
        for (const action *s = first; s < end; s++)
            operate(s->opcode, s->dst + i, s->a + i, s->b + i, s->c + i, STRIP, 1);
    }
    for (const action *s = first; s < end && i < count; s++)
        apply(s->opcode, s->dst + i, s->a + i, s->b + i, s->c + i, count - i);
}

static void fill(float *dst, float value, int64_t count) {
    EACH_VECTOR(i, n, count, store_n(dst + i, splat(value), n));
}

#define READ(type, item, convert)                                                  \
    case type: {                                                                   \
        const item *src = (const item *)base + offset;                             \
        if (stride == 0) fill(dst, convert(*src), count);                          \
        else if (stride == 1)                                                      \
            for (int64_t i = 0; i < count; i++) dst[i] = convert(src[i]);          \
        else                                                                       \
            for (int64_t i = 0; i < count; i++) dst[i] = convert(src[i * stride]); \
    } break;

static void read_run(int type, float *restrict dst, const char *base, int64_t offset,
                     int64_t stride, int64_t count) {
    switch (type) {
        READ(T_F32, float, )
        READ(T_BF16, uint16_t, from_bf16)
        READ(T_BOOL, uint8_t, !!)
        READ(T_U8, uint8_t, )
        READ(T_I8, int8_t, )
        READ(T_U16, uint16_t, )
        READ(T_I16, int16_t, )
        READ(T_I32, int32_t, )
        READ(T_I64, int64_t, )
        READ(T_F64, double, )
    }
}

INLINE void narrow_run(uint16_t *dst, const float *src, int64_t count) {
#ifdef AVX2
    for (; count >= 2 * LANES; count -= 2 * LANES, src += 2 * LANES, dst += 2 * LANES) {
        vf x = load(src), y = load(src + LANES);
        if (any((vi)_mm256_cmp_ps(x, y, _CMP_UNORD_Q))) break;
        __m256i both =
            _mm256_packus_epi32((__m256i)(round_bits(x) >> 16), (__m256i)(round_bits(y) >> 16));
        store(dst, (vf)_mm256_permute4x64_epi64(both, 0xd8));
    }
#endif
    EACH_VECTOR(i, n, count, store_as(T_BF16, dst, i, load_n(src + i, n), n));
}

static void write_run(int type, char *base, int64_t offset, const float *restrict src,
                      int64_t count) {
    if (type == T_F32) memmove((float *)base + offset, src, 4 * count);
    else if (type == T_BOOL)
        for (int64_t i = 0; i < count; i++) base[offset + i] = src[i] != 0;
    else narrow_run((uint16_t *)base + offset, src, count);
}

/* Items [start, start + count) of an input as fp32: in place if they lie so, else in `buffer`. */
static const float *read_block(const map_operand *in, const char *base, int64_t start,
                               int64_t count, float *buffer) {
    const walk *w = &in->walk;
    int64_t last = w->ndim - 1, run = w->shape[last], stride = w->stride[last];
    int64_t offset = walk_offset(w, start), at = last ? start % run : start;
    if (in->type == T_F32 && stride == 1 && at + count <= run) return (const float *)base + offset;
    int64_t rows = last ? w->shape[last - 1] : 1, row = last ? start / run % rows : 0;
    for (int64_t done = 0;;) {
        int64_t n = least(run - at, count - done);
        read_run(in->type, buffer + done, base, offset, stride, n);
        if ((done += n) == count) return buffer;
        if (++row < rows) offset += w->stride[last - 1] - at * stride;
        else offset = walk_offset(w, start + done), row = 0;
        at = 0;
    }
}

/* The counterpart of read_block, for a result whose rows are dense but may lie apart. */
static void write_block(const map_operand *out, char *base, int64_t start, int64_t count,
                        const float *values) {
    int64_t last = out->walk.ndim - 1,
            run = out->walk.stride[last] == 1 ? out->walk.shape[last] : 1;
    for (int64_t done = 0, n; done < count; done += n) {
        n = least(run - (start + done) % run, count - done);
        write_run(out->type, base, walk_offset(&out->walk, start + done), values + done, n);
    }
}

static int64_t common_multiple(int64_t a, int64_t b) {
    int64_t x = a, y = b;
    for (int64_t rest; y; x = y, y = rest) rest = x % y;
    return a / x * b;
}

static effort map_prepare(const request *r, void *params) {
    map_params *p = params;
    p->formula = r->options, p->inputs = r->operand_count - MAP_INPUTS;
    int64_t period = LANES, plain = 1;
    for (int i = 0; i < r->operand_count; i++) {
        map_operand *o = &p->operand[i];
        o->type = r->operands[i].type, o->walk = walk_of(&r->operands[i], 0);
        p->size = walk_length(&o->walk);
        plain = plain && is_flat(&o->walk) && (i == MAP_OUT || o->type == T_F32);
        /* A short pattern that repeats, such as a bias, is laid out once for a whole task. */
        int64_t pattern = p->size / o->walk.shape[0];
        o->repeats =
            !o->walk.stride[0] && pattern <= BLOCK && common_multiple(period, pattern) <= BLOCK;
        if (o->repeats) period = common_multiple(period, pattern);
    }
    p->block = BLOCK - BLOCK % period;
    /* Longer tasks for long arrays: each start costs the hardware prefetcher its stream. */
    p->task_size = most(GRAIN, least(4 * GRAIN, p->size / (4 * r->threads))) / BLOCK * p->block;
    /* Where no register is written, a block need not fit one. */
    if (plain && !p->formula->constants &&
        p->formula->length <= (p->operand[MAP_OUT].type == T_F32))
        p->block = p->task_size;
    return (effort){ceil_div(p->size, p->task_size), 0};
}

static void map_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const map_params *p = params;
    const map_options *f = p->formula;
    const map_operand *result = &p->operand[MAP_OUT], *input = &p->operand[MAP_INPUTS];
    _Alignas(64) float registers[REGISTERS][BLOCK + 16]; /* padded against 4K aliasing */
    const float *value[REGISTERS];
    int64_t first = task * p->task_size, end = least(first + p->task_size, p->size);
    for (int i = 0; i < f->constants; i++) {
        fill(registers[f->code[i].dst], f->code[i].value, least(p->block, end - first));
        value[f->code[i].dst] = registers[f->code[i].dst];
    }
    float *direct =
        result->type == T_F32 && is_flat(&result->walk) ? (float *)operands[MAP_OUT] : NULL;
    /* NumPy aligns to 16 bytes only. A short first block keeps later stores within cache lines. */
    int64_t lead = direct && p->size > BLOCK ? -((uintptr_t)direct / 4 + first) % 16 : 0;
    for (int64_t start = first, count; start < end; start += count) {
        count = least(start == first && lead ? lead : p->block, end - start);
        float *out = direct ? direct + start : NULL;
        for (int i = 0; i < p->inputs; i++)
            if (start <= first + lead || !input[i].repeats)
                value[i] =
                    read_block(&input[i], operands[MAP_INPUTS + i], start, count, registers[i]);
        const float *streams[MAX_OPERANDS + 1], **next = streams;
        for (int i = 0; i < p->inputs; i++)
            if (value[i] != registers[i] && !input[i].repeats) *next++ = value[i];
        next[0] = out, next[1] = NULL;
        action actions[MAX_CODE];
        for (int i = f->constants; i < f->length; i++) {
            const instruction *op = &f->code[i];
            float *dst = out && i == f->length - 1 ? out : registers[op->dst];
            actions[i] = (action){op->opcode, dst, value[op->a], value[op->b], value[op->c]};
            value[op->dst] = dst;
        }
        run_actions(actions + f->constants, actions + f->length, count, streams);
        if (value[f->result] != out)
            write_block(result, operands[MAP_OUT], start, count, value[f->result]);
    }
}

static const kernel map_kernel = {map_prepare, map_task, sizeof(map_params), sizeof(map_operand)};
