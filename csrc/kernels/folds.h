/* Reductions of each row of a matrix to one item. Short rows are taken in order, as NumPy does. */
#pragma once
#include "loops.h"

typedef void (*row_fold)(void *dst, const void *src, int64_t rows, int64_t cols, int64_t pitch);

/* Halves `width` lanes, from twice as many. */
#define HALVE(item, lanes, width, formula)       \
    for (int i = 0; i < width; i++) {            \
        item x = lanes[i], y = lanes[i + width]; \
        lanes[i] = formula;                      \
    }
#define FOLD_LANES(item, width, formula)                              \
    {                                                                 \
        item lanes[width];                                            \
        memcpy(lanes, row, sizeof lanes);                             \
        for (done = width; done + width <= cols; done += width)       \
            _Pragma("GCC unroll 1") for (int i = 0; i < width; i++) { \
                item x = lanes[i], y = row[done + i];                 \
                lanes[i] = formula;                                   \
            }                                                         \
        HALVE(item, lanes, width / 2, formula)                        \
        HALVE(item, lanes, width / 4, formula)                        \
        HALVE(item, lanes, width / 8, formula)                        \
        HALVE(item, lanes, width / 16, formula)                       \
        HALVE(item, lanes, width / 32, formula)                       \
        total = lanes[0];                                             \
    }
#define DEFINE_FOLD(T, item, opcode, formula)                                               \
    static void fold_##T##_##opcode(void *dst, const void *src, int64_t rows, int64_t cols, \
                                    int64_t pitch) {                                        \
        for (int64_t r = 0; r < rows; r++) {                                                \
            const item *row = (const item *)src + r * pitch;                                \
            item total = row[0];                                                            \
            int64_t done = 1;                                                               \
            if (cols >= 128) FOLD_LANES(item, 32, formula)                                  \
            else if (cols >= 8) FOLD_LANES(item, 8, formula)                                \
            _Pragma("GCC unroll 1") for (; done < cols; done++) {                           \
                item x = total, y = row[done];                                              \
                total = formula;                                                            \
            }                                                                               \
            ((item *)dst)[r] = total;                                                       \
        }                                                                                   \
    }
#define LIST_FOLD(T, item, opcode, formula) [T_##T][OP_##opcode] = fold_##T##_##opcode,

#define EXTREMES(X, T, item) X(T, item, MAXIMUM, LARGER(x, y)) X(T, item, MINIMUM, SMALLER(x, y))
#define TOTALS(X, T, item) X(T, item, ADD, x + y) X(T, item, MULTIPLY, x *y)
#define FOLDS(X)                                                                \
    EXTREMES(X, F32, float)                                                     \
    EXTREMES(X, F64, double) EXTREMES(X, U8, uint8_t) EXTREMES(X, I32, int32_t) \
        EXTREMES(X, I64, int64_t) TOTALS(X, F32, float) TOTALS(X, F64, double)  \
            TOTALS(X, I64, uint64_t)
FOLDS(DEFINE_FOLD)

static const row_fold folds[TYPES][OPCODES] = {FOLDS(LIST_FOLD)};
