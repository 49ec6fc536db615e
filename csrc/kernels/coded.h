/* Reads panels of weights that are held as 4-bit or 8-bit codes: see `coding` in api.h. */
#pragma once
#include "bytes.h"

/* Rows in a tile: of fp32, which is worth it only for so few; and of bytes. */
enum { FEW_CODED_ROWS = 2, ROUNDED_ROWS = 4 };
/* So far ahead that memory has time to answer. */
enum { CODES_AHEAD = 2048 };

/* The sums of `rows` rows of `k` terms with one panel, as (rows, PANEL). */
typedef struct {
    const float *a;
    const char *panel;
    float *sums;
    int64_t rows, k, lda;
} coded_tile;

INLINE int64_t zeros_offset(const coding *c) { return PANEL * float_size(c->scale_type); }
INLINE int64_t codes_offset(const coding *c) {
    return zeros_offset(c) + (c->zero_type == T_F32 ? 4 * PANEL : c->zero_type == T_U8 ? PANEL : 0);
}
INLINE int64_t record_bytes(const coding *c) {
    return codes_offset(c) + c->block * c->bits * (PANEL / 8);
}
INLINE vf scales_of(const coding *c, const char *record, int v) {
    return load_as(c->scale_type, record, v * LANES, LANES);
}
INLINE vf zeros_of(const coding *c, const char *record, int v, const int bits) {
    const char *zeros = record + zeros_offset(c);
    if (c->zero_type == T_OTHER) return splat(1 << (bits - 1));
    if (c->zero_type == T_F32) return load(zeros + v * VECTOR_BYTES);
    return to_floats(load_bytes(T_U8, zeros + v * LANES, LANES));
}

/* Term j of an octet, for a vector of columns. */
INLINE vf code_of(const char *octet, int v, const int j, const int bits) {
    vu words = (vu)load_words(octet + j * bits / 32 * QUAD_BYTES + v * VECTOR_BYTES);
    return to_floats((vi)(words >> (j * bits % 32) & ((1 << bits) - 1)));
}

INLINE void decode_as(const coding c, float *dst, const char *panel, int64_t first, int64_t end,
                      const int bits) {
    const char *record = panel + first / c.block * record_bytes(&c);
    for (int64_t skip = first % c.block; first < end; record += record_bytes(&c), skip = 0) {
        const int64_t count = least(c.block - skip, end - first);
        const char *octet = record + codes_offset(&c) + skip * bits * (PANEL / 8);
        vf scale[PANEL_VECTORS], zero[PANEL_VECTORS];
        UNROLLED (v, PANEL_VECTORS)
            scale[v] = scales_of(&c, record, v), zero[v] = zeros_of(&c, record, v, bits);
        for (int64_t k = 0; k < count; k += 8, octet += bits * PANEL, dst += 8 * PANEL) {
            __builtin_prefetch(octet + CODES_AHEAD);
            UNROLLED (j, 8)
                UNROLLED (v, PANEL_VECTORS)
                    store(dst + j * PANEL + v * LANES,
                          (code_of(octet, v, j, bits) - zero[v]) * scale[v]);
        }
        first += count;
    }
}

/* Terms [first, end) as a panel of fp32. It starts and ends on whole octets. */
static void decode(const coding *c, float *dst, const char *panel, int64_t first, int64_t end) {
    if (c->bits == 4) decode_as(*c, dst, panel, first, end, 4);
    else decode_as(*c, dst, panel, first, end, 8);
}

#define EACH_TOTAL(r, v) \
    UNROLLED (r, rows)   \
        UNROLLED (v, PANEL_VECTORS)

INLINE void exact_tile(const coding c, const coded_tile *t, const int rows, const int bits) {
    vf total[FEW_CODED_ROWS][PANEL_VECTORS] = {{{0}}};
    const char *record = t->panel;
    for (int64_t k = 0; k < t->k; record += record_bytes(&c)) {
        vf sums[2][FEW_CODED_ROWS][PANEL_VECTORS] = {{{{0}}}}, zero[PANEL_VECTORS];
        UNROLLED (v, PANEL_VECTORS) zero[v] = zeros_of(&c, record, v, bits);
        const char *octet = record + codes_offset(&c);
        for (const int64_t end = least(k + c.block, t->k); k < end; k += 8, octet += bits * PANEL) {
            __builtin_prefetch(octet + CODES_AHEAD);
            UNROLLED (j, 8)
                EACH_TOTAL (r, v) {
                    vf *sum = &sums[rows == 1 ? j % 2 : 0][r][v]; /* two chains hide the latency */
                    *sum = madd(splat(t->a[r * t->lda + k + j]),
                                code_of(octet, v, j, bits) - zero[v], *sum);
                }
        }
        EACH_TOTAL (r, v)
            total[r][v] =
                madd(sums[0][r][v] + sums[1][r][v], scales_of(&c, record, v), total[r][v]);
    }
    EACH_TOTAL (r, v) store(t->sums + r * PANEL + v * LANES, total[r][v]);
}

/* A span's 32 products of a 4-bit code and a byte fit 16 bits, since each lane takes half. */
INLINE void rounded_tile(const coding c, const coded_tile *t, const int rows, const int bits,
                         const int instruction) {
    const int64_t lda = t->lda;
    const int in_halves = SUMS_PAIRS && !instruction && bits == 4;
    const float *x = t->a;
    const char *record = t->panel, *octet = record + codes_offset(&c);
    vf total[ROUNDED_ROWS][PANEL_VECTORS] = {{{0}}};
    for (int64_t k = 0, in_block = 0; k < t->k; k += c.span, in_block += c.span, x += 2) {
        if (in_block == c.block) record = octet, octet += codes_offset(&c), in_block = 0;
        vi sums[ROUNDED_ROWS][PANEL_VECTORS] = {{{0}}};
        for (const float *end = x + c.span / 4; x < end; x += 2, octet += bits * PANEL) {
            __builtin_prefetch(octet + CODES_AHEAD);
            UNROLLED (quad, 2)
                EACH_TOTAL (r, v) {
                    vu words =
                        (vu)load_words(octet + (bits == 8) * quad * QUAD_BYTES + v * VECTOR_BYTES);
                    vi codes = (vi)(bits == 4 ? words >> 4 * quad & 0x0f0f0f0f
                                              : words ^ SHIFT * 0x01010101u);
                    vi bytes = splat_word(x + r * lda + quad);
#if SUMS_PAIRS
                    if (in_halves)
                        sums[r][v] = settled((vi)((vs)sums[r][v] + pair_sums(codes, bytes)));
#endif
                    if (!in_halves)
                        sums[r][v] = settled(dot(instruction, sums[r][v], codes, bytes));
                }
        }
        UNROLLED (v, PANEL_VECTORS) {
            const vf scale = scales_of(&c, record, v);
            const vf less = (bits == 8 ? (float)SHIFT : 0) - zeros_of(&c, record, v, bits);
            UNROLLED (r, rows) {
                vf sum = to_floats(in_halves ? widen_pairs((vs)sums[r][v]) : sums[r][v]);
                sum = madd(less, splat(x[r * lda + 1]), sum);
                total[r][v] = madd(sum, scale * x[r * lda], total[r][v]);
            }
        }
    }
    EACH_TOTAL (r, v) store(t->sums + r * PANEL + v * LANES, total[r][v]);
}

INLINE void any_coded_tile(const coding *c, const coded_tile *t, const int rows, const int bits) {
    if (!c->span && rows <= FEW_CODED_ROWS) exact_tile(*c, t, rows, bits);
    else if (ops_dots) rounded_tile(*c, t, rows, bits, 1);
    else rounded_tile(*c, t, rows, bits, 0);
}

#define CODED_CASE(rows)                                 \
    case rows:                                           \
        if (c->bits == 4) any_coded_tile(c, t, rows, 4); \
        else any_coded_tile(c, t, rows, 8);              \
        break;

static void multiply_tile(const coding *c, const coded_tile *t) {
    switch (t->rows) {
        CODED_CASE(1)
        CODED_CASE(2)
        CODED_CASE(3)
        CODED_CASE(4)
    }
}
