/* Bit-exact strided copies, with shuffles for transposes of 2- and 4-byte items. */
#pragma once
#include <stdlib.h>

#include "simd.h"

/* A stack of planes, cut into tiles. */
typedef struct {
    int64_t itemsize, rows, cols, tile_rows, tile_cols, tiles, tiles_per_task;
    int64_t src_row, src_col, dst_row, dst_col;
    walk src_planes, dst_planes;
} copy_params;

#if defined(AVX2) || defined(AVX512)
INLINE __m256i load_pair(const char *low, const char *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const void *)low)),
                                   _mm_loadu_si128((const void *)high), 1);
}

/* Transposes the 16-byte squares in both halves of v, by repeated interleaving. */
INLINE void transpose_halves(__m256i *v, int size) {
    const int n = 16 / size;
    UNROLL
    for (int round = 1; round < n; round *= 2) {
        __m256i t[8];
        UNROLL
        for (int i = 0; i < n / 2; i++) {
            __m256i a = v[i], b = v[i + n / 2];
            t[2 * i] = size == 4 ? _mm256_unpacklo_epi32(a, b) : _mm256_unpacklo_epi16(a, b);
            t[2 * i + 1] = size == 4 ? _mm256_unpackhi_epi32(a, b) : _mm256_unpackhi_epi16(a, b);
        }
        UNROLL
        for (int i = 0; i < n; i++) v[i] = t[i];
    }
}

/* Reads 16 bytes from each of 32 / size columns and writes 32 bytes to each of `rows` rows. */
INLINE void transpose_block(char *dst, int64_t dst_row, const char *src, int64_t src_col,
                            int64_t rows, int size) {
    const int n = 16 / size;
    __m256i v[8];
    UNROLL
    for (int i = 0; i < n; i++) v[i] = load_pair(src + i * src_col, src + (i + n) * src_col);
    transpose_halves(v, size);
    UNROLL
    for (int i = 0; i < n; i++)
        if (i < rows) _mm256_storeu_si256((void *)(dst + i * dst_row), v[i]);
}

/* The mirror image, for narrow rows. Stores may overlap, so they go in rising order. */
INLINE void transpose_narrow(char *dst, int64_t dst_row, const char *src, int64_t src_col,
                             int64_t cols, int size) {
    const int n = 16 / size;
    __m256i v[8];
    UNROLL
    for (int i = 0; i < n; i++)
        v[i] = _mm256_loadu_si256((const void *)(src + least(i, cols - 1) * src_col));
    transpose_halves(v, size);
    UNROLL
    for (int i = 0; i < n; i++)
        _mm_storeu_si128((void *)(dst + i * dst_row), _mm256_castsi256_si128(v[i]));
    UNROLL
    for (int i = 0; i < n; i++)
        _mm_storeu_si128((void *)(dst + (n + i) * dst_row), _mm256_extracti128_si256(v[i], 1));
}
#endif

/* Strides are in bytes from here on. */
INLINE void copy_items(char *dst, int64_t dst_row, int64_t dst_col, const char *src,
                       int64_t src_row, int64_t src_col, int64_t rows, int64_t cols, int size) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < cols; c++)
            memcpy(dst + r * dst_row + c * dst_col, src + r * src_row + c * src_col, size);
}

/* dst[r][c] = src[c][r]. A ragged edge is covered by a last block that overlaps its neighbour. */
INLINE void transpose_tile(char *dst, int64_t dst_row, const char *src, int64_t src_col,
                           int64_t rows, int64_t cols, int size) {
    int64_t r = 0, c = 0;
#if defined(AVX2) || defined(AVX512)
    const int64_t n = 16 / size, wide = 2 * n;
    if (rows >= n && cols >= wide) {
        for (r = 0; r < rows; r += n)
            for (c = 0; c < cols; c += wide) {
                int64_t top = least(r, rows - n), left = least(c, cols - wide);
                transpose_block(dst + top * dst_row + left * size, dst_row,
                                src + left * src_col + top * size, src_col, n, size);
            }
        return;
    }
    if (cols >= n && rows >= wide) {
        for (r = 0; r < rows; r += wide) {
            int64_t top = least(r, rows - wide);
            UNROLL
            for (int edge = 0; edge < 2; edge++)
                transpose_narrow(dst + top * dst_row + edge * (cols - n) * size, dst_row,
                                 src + edge * (cols - n) * src_col + top * size, src_col, n, size);
        }
        return;
    }
    /* With few channels a block runs into the next pixels, so the last ones are left over. */
    if (cols < n && dst_row == cols * size)
        for (; r + wide + n <= rows; r += wide)
            transpose_narrow(dst + r * dst_row, dst_row, src + r * size, src_col, cols, size);
    else if (rows < n && src_col == rows * size)
        for (; c + wide + n <= cols; c += wide)
            transpose_block(dst + c * size, dst_row, src + c * src_col, src_col, rows, size);
#endif
    copy_items(dst + r * dst_row + c * size, dst_row, size, src + c * src_col + r * size, size,
               src_col, rows - r, cols - c, size);
}

INLINE void copy_tile(const copy_params *p, char *dst, const char *src, int64_t rows, int64_t cols,
                      int size) {
    int64_t dst_row = p->dst_row * size, src_row = p->src_row * size, src_col = p->src_col * size;
    if (p->dst_col == 1 && p->src_col == 1)
        for (int64_t r = 0; r < rows; r++)
            memcpy(dst + r * dst_row, src + r * src_row, cols * size);
    else if (p->dst_col == 1 && p->src_row == 1 && (size == 2 || size == 4))
        transpose_tile(dst, dst_row, src, src_col, rows, cols, size);
    else if (cols < LANES) /* the longer loop goes inside */
        copy_items(dst, p->dst_col * size, dst_row, src, src_col, src_row, cols, rows, size);
    else copy_items(dst, dst_row, p->dst_col * size, src, src_row, src_col, rows, cols, size);
}

/* Takes an axis out of a walk, and returns its stride. */
static int64_t remove_axis(walk *w, int64_t axis) {
    int64_t stride = w->stride[axis];
    for (w->ndim--; axis < w->ndim; axis++)
        w->shape[axis] = w->shape[axis + 1], w->stride[axis] = w->stride[axis + 1];
    return stride;
}

static effort copy_prepare(const request *r, void *params) {
    copy_params *p = params;
    walk walks[2], *dst = &walks[COPY_OUT], *src = &walks[COPY_X];
    walk_together(r->operands, 2, 0, walks);
    int64_t last = dst->ndim - 1, across = last - 1, nearest = llabs(src->stride[last]);
    p->itemsize = r->operands[COPY_X].itemsize, p->rows = 1, p->cols = dst->shape[last];
    p->dst_col = remove_axis(dst, last), p->src_col = remove_axis(src, last);
    /* The plane's other axis is the one along which the source is closest to contiguous. */
    for (int64_t d = 0; d < last; d++)
        if (src->stride[d] && llabs(src->stride[d]) < nearest)
            across = d, nearest = llabs(src->stride[d]);
    if (last) {
        p->rows = dst->shape[across];
        p->dst_row = remove_axis(dst, across), p->src_row = remove_axis(src, across);
    }
    if (nearest == llabs(p->src_col)) {
        p->tile_rows = least(p->rows, ceil_div(GRAIN, p->cols));
        p->tile_cols = least(p->cols, GRAIN);
    } else if (p->rows < p->cols) {
        p->tile_rows = least(p->rows, even(p->rows, 64, 32));
        p->tile_cols = least(p->cols, even(p->cols, GRAIN / 2 / p->tile_rows, 32));
    } else {
        p->tile_cols = least(p->cols, even(p->cols, 64, 32));
        p->tile_rows = least(p->rows, even(p->rows, GRAIN / 2 / p->tile_cols, 32));
    }
    p->dst_planes = *dst, p->src_planes = *src;
    p->tiles = walk_length(dst) * ceil_div(p->rows, p->tile_rows) * ceil_div(p->cols, p->tile_cols);
    p->tiles_per_task = ceil_div(GRAIN, p->tile_rows * p->tile_cols);
    return (effort){ceil_div(p->tiles, p->tiles_per_task), 0, item_count(r->operands) / GRAIN};
}

static void copy_task(const void *params, char *const *operands, int64_t task, worker *worker) {
    const copy_params *p = params;
    int64_t down = ceil_div(p->rows, p->tile_rows), across = ceil_div(p->cols, p->tile_cols);
    int64_t end = least((task + 1) * p->tiles_per_task, p->tiles);
    for (int64_t tile = task * p->tiles_per_task; tile < end; tile++) {
        int64_t plane = tile / (down * across);
        int64_t r = tile / across % down * p->tile_rows, c = tile % across * p->tile_cols;
        int64_t rows = least(p->tile_rows, p->rows - r), cols = least(p->tile_cols, p->cols - c);
        char *dst = operands[COPY_OUT] + p->itemsize * (walk_offset(&p->dst_planes, plane) +
                                                        r * p->dst_row + c * p->dst_col);
        const char *src = operands[COPY_X] + p->itemsize * (walk_offset(&p->src_planes, plane) +
                                                            r * p->src_row + c * p->src_col);
        switch (p->itemsize) {
            case 1: copy_tile(p, dst, src, rows, cols, 1); break;
            case 2: copy_tile(p, dst, src, rows, cols, 2); break;
            case 4: copy_tile(p, dst, src, rows, cols, 4); break;
            default: copy_tile(p, dst, src, rows, cols, 8);
        }
    }
}

static const kernel copy_kernel = {copy_prepare, copy_task, sizeof(copy_params)};
