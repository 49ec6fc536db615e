/* Reductions of each row of a matrix to one item. Short rows are taken in order, as NumPy does. */
#pragma once
#include "loops.h"

typedef void (*row_fold)(void *dst, const void *src, int64_t rows, int64_t cols, int64_t pitch);

INLINE vd d_add(vd a, vd b) { return a + b; }
INLINE vd d_maximum(vd a, vd b) { return d_pick(a != a, a, d_above(a, b)); }
INLINE vd d_minimum(vd a, vd b) { return d_pick(a != a, a, d_below(a, b)); }

/* The compiler may not reorder floats, so their whole vectors are spelled out. */
#define WHOLE_VECTORS(item, vector, lanes, load, combine, formula)                               \
    if (cols >= lanes) {                                                                         \
        vector sum = load(row, lanes);                                                           \
        done = lanes;                                                                            \
        if (cols >= 4 * lanes) {                                                                 \
            vector sums[4];                                                                      \
            UNROLL                                                                               \
            for (int j = 0; j < 4; j++) sums[j] = load(row + j * lanes, lanes);                  \
            for (done = 4 * lanes; done + 4 * lanes <= cols; done += 4 * lanes) {                \
                UNROLL                                                                           \
                for (int j = 0; j < 4; j++)                                                      \
                    sums[j] = combine(sums[j], load(row + done + j * lanes, lanes));             \
            }                                                                                    \
            sum = combine(combine(sums[0], sums[1]), combine(sums[2], sums[3]));                 \
        }                                                                                        \
        for (; done + lanes <= cols; done += lanes) sum = combine(sum, load(row + done, lanes)); \
        item parts[lanes];                                                                       \
        memcpy(parts, &sum, sizeof parts);                                                       \
        UNROLL                                                                                   \
        for (int half = lanes / 2; half; half /= 2)                                              \
            for (int i = 0; i < half; i++) {                                                     \
                item x = parts[i], y = parts[i + half];                                          \
                parts[i] = formula;                                                              \
            }                                                                                    \
        total = parts[0];                                                                        \
    }
#define F32_VECTORS(name, formula) WHOLE_VECTORS(float, vf, LANES, load_n, name, formula)
#define F64_VECTORS(name, formula) \
    WHOLE_VECTORS(double, vd, DOUBLE_LANES, load_doubles, d_##name, formula)
#define NO_VECTORS(name, formula)

#define DEFINE_FOLD(T, item, opcode, VECTORS, name, formula)                                \
    static void fold_##T##_##opcode(void *dst, const void *src, int64_t rows, int64_t cols, \
                                    int64_t pitch) {                                        \
        for (int64_t r = 0; r < rows; r++) {                                                \
            const item *row = (const item *)src + r * pitch;                                \
            item total = row[0];                                                            \
            int64_t done = 1;                                                               \
            if (cols >= 8) {                                                                \
                VECTORS(name, formula)                                                      \
            }                                                                               \
            for (; done < cols; done++) {                                                   \
                item x = total, y = row[done];                                              \
                total = formula;                                                            \
            }                                                                               \
            ((item *)dst)[r] = total;                                                       \
        }                                                                                   \
    }
#define LIST_FOLD(T, item, opcode, ...) [T_##T][OP_##opcode] = fold_##T##_##opcode,

#define FLOAT_FOLDS(X, T, item)                             \
    X(T, item, ADD, T##_VECTORS, add, x + y)                \
    X(T, item, MAXIMUM, T##_VECTORS, maximum, LARGER(x, y)) \
    X(T, item, MINIMUM, T##_VECTORS, minimum, SMALLER(x, y))
#define INTEGER_FOLDS(X, T, item)                    \
    X(T, item, MAXIMUM, NO_VECTORS, , x > y ? x : y) \
    X(T, item, MINIMUM, NO_VECTORS, , x < y ? x : y)
#define FOLDS(X)                               \
    FLOAT_FOLDS(X, F32, float)                 \
    FLOAT_FOLDS(X, F64, double)                \
    INTEGER_FOLDS(X, U8, uint8_t)              \
    INTEGER_FOLDS(X, I32, int32_t)             \
    INTEGER_FOLDS(X, I64, int64_t)             \
    X(I64, uint64_t, ADD, NO_VECTORS, , x + y) \
    X(I64, uint64_t, MULTIPLY, NO_VECTORS, , x *y)
FOLDS(DEFINE_FOLD)

static const row_fold folds[TYPES][OPCODES] = {FOLDS(LIST_FOLD)};
