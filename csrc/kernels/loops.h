/* The register machine's operations: a loop over adjacent items for each type and opcode. Those in
 * plain C are left to the compiler's vectoriser. `dst` may be a source of its own item size. */
#pragma once
#include "bytes.h"
#include "doubles.h"
#include "functions.h"
#include "runs.h"

typedef void (*loop)(void *dst, const void *a, const void *b, const void *c, int64_t count);

#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define LOOP(name) \
    static void name(void *dst, const void *a, const void *b, const void *c, int64_t count)

/* x is of type `first`, and y and z are of type `item`. */
#define PLAIN_LOOP(name, result, first, item, formula)                                       \
    LOOP(name) {                                                                             \
        INDEPENDENT                                                                          \
        for (int64_t i = 0; i < count; i++) {                                                \
            __attribute__((unused)) first x = ((const first *)a)[i];                         \
            __attribute__((unused)) item y = ((const item *)b)[i], z = ((const item *)c)[i]; \
            ((result *)dst)[i] = formula;                                                    \
        }                                                                                    \
    }

/* Each list calls X(type, item, the type to add and multiply in, opcode, result, formula). */
#define COMPARISONS(X, T, item, w)             \
    X(T, item, w, LESS, uint8_t, x < y)        \
    X(T, item, w, LESS_EQUAL, uint8_t, x <= y) \
    X(T, item, w, EQUAL, uint8_t, x == y)      \
    X(T, item, w, NOT_EQUAL, uint8_t, x != y)
#define ARITHMETIC(X, T, item, w)               \
    COMPARISONS(X, T, item, w)                  \
    X(T, item, w, NEGATE, item, -(w)x)          \
    X(T, item, w, ADD, item, (w)x + y)          \
    X(T, item, w, SUBTRACT, item, (w)x - y)     \
    X(T, item, w, MULTIPLY, item, (w)x *y)      \
    X(T, item, w, MAXIMUM, item, LARGER(x, y))  \
    X(T, item, w, MINIMUM, item, SMALLER(x, y)) \
    X(T, item, w, ADD_ADD, item, (w)x + y + z)  \
    X(T, item, w, MULTIPLY_ADD, item, (w)x *y + z)
#define ON_INTEGERS(X, T, item, w)         \
    ARITHMETIC(X, T, item, w)              \
    X(T, item, w, BITWISE_AND, item, x &y) \
    X(T, item, w, BITWISE_OR, item, x | y) \
    X(T, item, w, BITWISE_XOR, item, x ^ y)
#define ON_FLOATS(X, T, item, w)                        \
    ARITHMETIC(X, T, item, w)                           \
    X(T, item, w, DIVIDE, item, x / y)                  \
    X(T, item, w, ADD_SUBTRACT, item, x + y - z)        \
    X(T, item, w, ADD_MULTIPLY, item, (x + y) * z)      \
    X(T, item, w, SUBTRACT_ADD, item, x - y + z)        \
    X(T, item, w, SUBTRACT_SUBTRACT, item, x - y - z)   \
    X(T, item, w, SUBTRACT_MULTIPLY, item, (x - y) * z) \
    X(T, item, w, SUBTRACT_DIVIDE, item, (x - y) / z)   \
    X(T, item, w, MULTIPLY_SUBTRACT, item, x *y - z)    \
    X(T, item, w, MULTIPLY_MULTIPLY, item, x * y * z)   \
    X(T, item, w, MULTIPLY_DEDUCT, item, z - x * y)
#define PLAIN_LOOPS(X)                                  \
    ON_INTEGERS(X, U8, uint8_t, uint8_t)                \
    ON_INTEGERS(X, I32, int32_t, uint32_t)              \
    ON_INTEGERS(X, I64, int64_t, uint64_t)              \
    ON_FLOATS(X, F32, float, float)                     \
    ON_FLOATS(X, F64, double, double)                   \
    X(F32, float, , ABS, float, fabsf(x))               \
    X(F32, float, , SQRT, float, sqrtf(x))              \
    X(F64, double, , ABS, double, fabs(x))              \
    X(F64, double, , SQRT, double, sqrt(x))             \
    X(BOOL, uint8_t, , BITWISE_AND, uint8_t, !!x & !!y) \
    X(BOOL, uint8_t, , BITWISE_OR, uint8_t, !!(x | y))

/* These keep NaN. */
#define LARGER(x, y) ((x > y) | (x != x) ? x : y)
#define SMALLER(x, y) ((x < y) | (x != x) ? x : y)

#define DEFINE_PLAIN(T, item, w, opcode, result, formula) \
    PLAIN_LOOP(T##_##opcode, result, item, item, formula)
#define LIST_PLAIN(T, item, w, opcode, ...) [T_##T][OP_##opcode] = T##_##opcode,
PLAIN_LOOPS(DEFINE_PLAIN)

#define VECTOR_LOOPS(X)                                     \
    X(F32, EXP, v_exp(x))                                   \
    X(F32, LOG, v_log(x))                                   \
    X(F32, TANH, v_tanh(x))                                 \
    X(F32, SIGMOID, v_sigmoid(x))                           \
    X(F32, SOFTPLUS, v_softplus(x))                         \
    X(F32, ERF, v_erf(x))                                   \
    X(F32, GELU, v_gelu(x))                                 \
    X(F32, GELU_TANH, v_gelu_tanh(x))                       \
    X(F32, CANCELLING_GELU, v_gelu(cancelled(x)))           \
    X(F32, CANCELLING_GELU_TANH, v_gelu_tanh(cancelled(x))) \
    X(F32, SILU, v_silu(x))                                 \
    X(F32, RELU, above(splat(0), x) + 0.0f)                 \
    X(F32, EXPM1, v_expm1(x))                               \
    X(F32, ROUND_BF16, (vf)(bf16_bits(x) & 0xffff0000))     \
    X(F32, ROUND_F16, from_f16(to_f16(x)))                  \
    X(F32, RINT, v_rint(x))                                 \
    X(F32, FLOOR, v_floor(x))                               \
    X(F32, CEIL, -v_floor(-x))                              \
    X(F32, SIN, v_sine(x, 0))                               \
    X(F32, COS, v_sine(x, 1))                               \
    X(F64, EXP, d_exp(x))                                   \
    X(F64, LOG, d_log(x))                                   \
    X(F64, TANH, d_tanh(x))                                 \
    X(F64, ERF, d_erf(x))                                   \
    X(F64, RINT, d_rint(x))                                 \
    X(F64, FLOOR, d_floor(x))                               \
    X(F64, CEIL, d_ceil(x))                                 \
    X(F64, SIN, d_sin(x))                                   \
    X(F64, COS, d_cos(x))

#define EACH_F32(formula)                       \
    EACH_VECTOR(i, n, count, {                  \
        vf x = load_n((const float *)a + i, n); \
        store_n((float *)dst + i, formula, n);  \
    })
#define EACH_F64(formula)                                      \
    for (int64_t i = 0; i < count; i += DOUBLE_LANES) {        \
        vd x = load_doubles((const double *)a + i, count - i); \
        store_doubles((double *)dst + i, formula, count - i);  \
    }
#define DEFINE_VECTOR(T, opcode, formula) \
    LOOP(T##_##opcode) { EACH_##T(formula); }
#define LIST_VECTOR(T, opcode, formula) [T_##T][OP_##opcode] = T##_##opcode,
VECTOR_LOOPS(DEFINE_VECTOR)

#define OPERAND(p) load_n((const float *)p + i, n)
LOOP(F32_SNAP) { EACH_F32(snap(x, OPERAND(b), OPERAND(c))); }
LOOP(F32_LEAKY_RELU) { EACH_F32(v_leaky_relu(x, OPERAND(b))); }
LOOP(F32_HARD_SWISH) { EACH_F32(v_hard_swish(x, OPERAND(b), OPERAND(c))); }

static const loop loops[TYPES][OPCODES] = {[T_F32][OP_SNAP] = F32_SNAP,
                                           [T_F32][OP_LEAKY_RELU] = F32_LEAKY_RELU,
                                           [T_F32][OP_HARD_SWISH] = F32_HARD_SWISH,
                                           PLAIN_LOOPS(LIST_PLAIN) VECTOR_LOOPS(LIST_VECTOR)};

typedef struct {
    uint64_t halves[2];
} sixteen_bytes;

/* By the size of an item. The condition is a boolean. */
PLAIN_LOOP(select_1, uint8_t, uint8_t, uint8_t, x ? y : z)
PLAIN_LOOP(select_2, uint16_t, uint8_t, uint16_t, x ? y : z)
PLAIN_LOOP(select_4, uint32_t, uint8_t, uint32_t, x ? y : z)
PLAIN_LOOP(select_8, uint64_t, uint8_t, uint64_t, x ? y : z)
PLAIN_LOOP(select_16, sixteen_bytes, uint8_t, sixteen_bytes, x ? y : z)
static const loop selections[] = {
    [1] = select_1, [2] = select_2, [4] = select_4, [8] = select_8, [16] = select_16};

/* Floats reach the narrower integers through int32, as in NumPy. */
#define CASTS(X)                 \
    X(BOOL, uint8_t, (x != 0), ) \
    X(U8, uint8_t, x, )          \
    X(I8, int8_t, x, )           \
    X(U16, uint16_t, x, )        \
    X(I16, int16_t, x, )         \
    X(U32, uint32_t, x, )        \
    X(I32, int32_t, x, )         \
    X(U64, uint64_t, x, )        \
    X(I64, int64_t, x, )         \
    X(F32, float, x, (int32_t))  \
    X(F64, double, x, (int32_t))
#define DEFINE_CASTS(T, item, value, narrowed)                  \
    PLAIN_LOOP(T##_to_bool, uint8_t, item, item, x != 0)        \
    PLAIN_LOOP(T##_to_8, uint8_t, item, item, narrowed value)   \
    PLAIN_LOOP(T##_to_16, uint16_t, item, item, narrowed value) \
    PLAIN_LOOP(T##_to_32, uint32_t, item, item, narrowed value) \
    PLAIN_LOOP(T##_to_64, int64_t, item, item, value)           \
    PLAIN_LOOP(T##_to_float, float, item, item, value)          \
    PLAIN_LOOP(T##_to_double, double, item, item, value)
#define LIST_CASTS(T, ...)                                                          \
    [T_##T] = {[T_BOOL] = T##_to_bool, [T_U8] = T##_to_8,      [T_I8] = T##_to_8,   \
               [T_U16] = T##_to_16,    [T_I16] = T##_to_16,    [T_U32] = T##_to_32, \
               [T_I32] = T##_to_32,    [T_U64] = T##_to_64,    [T_I64] = T##_to_64, \
               [T_F32] = T##_to_float, [T_F64] = T##_to_double},
CASTS(DEFINE_CASTS)
PLAIN_LOOP(double_to_complex, sixteen_bytes, uint64_t, uint64_t, ((sixteen_bytes){{x, 0}}))
#define NARROW_CASTS(T)                                       \
    LOOP(T##_to_float) { read_run(T_##T, dst, a, 0, count); } \
    LOOP(float_to_##T) { write_run(T_##T, dst, 0, a, count); }
#define LIST_NARROW(T) [T_##T][T_F32] = T##_to_float, [T_F32][T_##T] = float_to_##T,
NARROW_CASTS(BF16)
NARROW_CASTS(F16)

static const loop casts[TYPES][TYPES] = {CASTS(LIST_CASTS) LIST_NARROW(BF16)
                                             LIST_NARROW(F16)[T_F64][T_C128] = double_to_complex};
