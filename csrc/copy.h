/* Bit-exact strided copies, with shuffles for transposes of 2- and 4-byte items. */
#pragma once
#include "simd.h"

#ifdef AVX2
INLINE __m256i load_pair(const char *low, const char *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const void *)low)),
                                   _mm_loadu_si128((const void *)high), 1);
}

/* Transposes the 16-byte squares in both halves of v, by repeated interleaving. */
INLINE void transpose_halves(__m256i *v, int size) {
    const int n = 16 / size;
    UNROLL for (int round = 1; round < n; round *= 2) {
        __m256i t[8];
        UNROLL for (int i = 0; i < n / 2; i++) {
            __m256i a = v[i], b = v[i + n / 2];
            t[2 * i] = size == 4 ? _mm256_unpacklo_epi32(a, b) : _mm256_unpacklo_epi16(a, b);
            t[2 * i + 1] = size == 4 ? _mm256_unpackhi_epi32(a, b) : _mm256_unpackhi_epi16(a, b);
        }
        UNROLL for (int i = 0; i < n; i++) v[i] = t[i];
    }
}

/* Reads 16 bytes from each of 32 / size columns and writes 32 bytes to each of `rows` rows. */
INLINE void transpose_block(char *dst, int64_t dst_row, const char *src, int64_t src_col,
                            int64_t rows, int size) {
    const int n = 16 / size;
    __m256i v[8];
    UNROLL for (int i = 0; i < n; i++) v[i] = load_pair(src + i * src_col, src + (i + n) * src_col);
    transpose_halves(v, size);
    UNROLL for (int i = 0; i < n; i++)
        if (i < rows) _mm256_storeu_si256((void *)(dst + i * dst_row), v[i]);
}

/* The mirror image, for narrow rows. Stores may overlap, so they go in rising order. */
INLINE void transpose_narrow(char *dst, int64_t dst_row, const char *src, int64_t src_col,
                             int64_t cols, int size) {
    const int n = 16 / size;
    __m256i v[8];
    UNROLL for (int i = 0; i < n; i++)
        v[i] = _mm256_loadu_si256((const void *)(src + least(i, cols - 1) * src_col));
    transpose_halves(v, size);
    UNROLL for (int i = 0; i < n; i++)
        _mm_storeu_si128((void *)(dst + i * dst_row), _mm256_castsi256_si128(v[i]));
    UNROLL for (int i = 0; i < n; i++)
        _mm_storeu_si128((void *)(dst + (n + i) * dst_row), _mm256_extracti128_si256(v[i], 1));
}
#endif

/* Strides are in bytes from here on. */
INLINE void copy_items(char *dst, int64_t dst_row, int64_t dst_col, const char *src, int64_t src_row,
                       int64_t src_col, int64_t rows, int64_t cols, int size) {
    for (int64_t r = 0; r < rows; r++)
        for (int64_t c = 0; c < cols; c++)
            memcpy(dst + r * dst_row + c * dst_col, src + r * src_row + c * src_col, size);
}

/* dst[r][c] = src[c][r]. A ragged edge is covered by a last block that overlaps its neighbour. */
INLINE void transpose_tile(char *dst, int64_t dst_row, const char *src, int64_t src_col,
                           int64_t rows, int64_t cols, int size) {
    int64_t r = 0, c = 0;
#ifdef AVX2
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
            UNROLL for (int edge = 0; edge < 2; edge++)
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
        for (int64_t r = 0; r < rows; r++) memcpy(dst + r * dst_row, src + r * src_row, cols * size);
    else if (p->dst_col == 1 && p->src_row == 1 && (size == 2 || size == 4))
        transpose_tile(dst, dst_row, src, src_col, rows, cols, size);
    else if (cols < LANES) /* the longer loop goes inside */
        copy_items(dst, p->dst_col * size, dst_row, src, src_col, src_row, cols, rows, size);
    else
        copy_items(dst, dst_row, p->dst_col * size, src, src_row, src_col, rows, cols, size);
}

static void copy_task(const void *params, char *const *operands, int64_t task, char *scratch) {
    (void)scratch;
    const copy_params *p = params;
    int64_t down = ceil_div(p->rows, p->tile_rows), across = ceil_div(p->cols, p->tile_cols);
    int64_t end = least((task + 1) * p->tiles_per_task, p->tiles);
    for (int64_t tile = task * p->tiles_per_task; tile < end; tile++) {
        int64_t plane = tile / (down * across);
        int64_t r = tile / across % down * p->tile_rows, c = tile % across * p->tile_cols;
        int64_t rows = least(p->tile_rows, p->rows - r), cols = least(p->tile_cols, p->cols - c);
        char *dst = operands[0] + p->itemsize *
                    (walk_offset(&p->dst_planes, plane) + r * p->dst_row + c * p->dst_col);
        const char *src = operands[1] + p->itemsize *
                          (walk_offset(&p->src_planes, plane) + r * p->src_row + c * p->src_col);
        switch (p->itemsize) {
            case 1: copy_tile(p, dst, src, rows, cols, 1); break;
            case 2: copy_tile(p, dst, src, rows, cols, 2); break;
            case 4: copy_tile(p, dst, src, rows, cols, 4); break;
            default: copy_tile(p, dst, src, rows, cols, 8);
        }
    }
}
