/* Each kernel is right when `fault` is 0. Any other value plants the fault of that number. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

typedef int64_t len;

void softmax(const float *x, float *y, len rows, len n, len fault) {
  for (len r = 0; r < rows; r++, x += n, y += n) {
    float top = fault == 1 ? 0 : fault == 2 ? -1e4f : -INFINITY, sum = 0;
    len searched = fault == 3 && n >= 16 ? n / 16 * 16 : n;
    len summed = fault == 4 && n > 2048 ? 2048 : fault == 5 && n > 65535 ? (uint16_t)n : n;
    for (len i = 0; i < searched; i++) top = x[i] > top ? x[i] : top;
    for (len i = 0; i < n; i++) y[i] = expf(x[i] - top);
    for (len i = 0; i < summed; i++) sum += y[i];
    for (len i = 0; i < n; i++) y[i] *= 1 / sum;
  }
}

void layer_norm(const float *x, const float *gain, const float *bias, float *y, len rows, len n,
                len fault) {
  for (len r = 0; r < rows; r++, x += n, y += n) {
    float mean = 0, spread = 0, squares = 0;
    for (len i = 0; i < n; i++) { /* Welford */
      float step = x[i] - mean;
      mean += step / (i + 1);
      spread += step * (x[i] - mean);
      squares += x[i] * x[i];
    }
    float variance = fault == 1 ? squares / n - mean * mean : spread / n;
    float scale = fault == 2 ? 1 / (sqrtf(variance) + 1e-5f) : 1 / sqrtf(variance + 1e-5f);
    for (len i = 0; i < n; i++) y[i] = (x[i] - mean) * scale * gain[i] + bias[i];
  }
}

void rms_norm(const float *x, const float *gain, float *y, len rows, len n, len fault) {
  for (len r = 0; r < rows; r++, x += n, y += n) {
    float squares = 0;
    len summed = fault == 1 ? n / 32 * 32 : fault == 2 && n > 4096 ? 4096 : n;
    for (len i = 0; i < summed; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / n + 1e-6f);
    for (len i = 0; i < n; i++) y[i] = x[i] * scale * gain[i];
  }
}

void row_sums(const float *x, float *y, len rows, len n, len compensated) {
  for (len r = 0; r < rows; r++, x += n) {
    float sum = 0, lost = 0;
    for (len i = 0; i < n; i++) {
      float term = x[i] - lost, next = sum + term;
      if (compensated) lost = (next - sum) - term;
      sum = next;
    }
    y[r] = sum;
  }
}

void rotary(const float *x, const int64_t *positions, float *y, len rows, len d, len fault) {
  for (len r = 0; r < rows; r++, x += d, y += d) {
    float position = fault == 1 ? (int16_t)positions[r] : fault == 2 ? r : positions[r];
    for (len i = 0, half = d / 2; i < half; i++) {
      float angle = position * expf(-logf(10000) * i / half), c = cosf(angle), s = sinf(angle);
      y[i] = x[i] * c - x[i + half] * s;
      y[i + half] = x[i] * s + x[i + half] * c;
    }
  }
}

/* Keys and values have the queries' width. */
void attention(const float *q, const float *k, const float *v, float *y, len queries, len keys,
               len d, len fault) {
  float *scores = malloc(sizeof(float) * (keys + 1));
  for (len i = 0; i < queries; i++, q += d, y += d) {
    float top = fault == 1 ? 0 : -INFINITY, sum = 0;
    for (len j = 0; j < keys; j++) {
      float dot = 0;
      for (len c = 0; c < d; c++) dot += q[c] * k[j * d + c];
      scores[j] = dot / sqrtf(d);
      top = fmaxf(top, scores[j]);
    }
    for (len c = 0; c < d; c++) y[c] = 0;
    for (len j = 0; j < keys; j++) {
      float weight = expf(scores[j] - top);
      sum += weight;
      for (len c = 0; c < d; c++) y[c] += weight * v[j * d + c];
    }
    for (len c = 0; c < d; c++) y[c] /= sum;
  }
  free(scores);
}

void quantise(const float *x, int8_t *y, len n, double scale, len fault) {
  float inverse = 1 / (float)scale;
  for (len i = 0; i < n; i++) {
    float t = x[i] * inverse;
    t = fault == 1 ? roundf(t) : fault == 2 ? floorf(t + 0.5f) : nearbyintf(t);
    y[i] = fault == 3 ? (int8_t)(int64_t)fminf(fmaxf(t, -1e9f), 1e9f) : fminf(fmaxf(t, -128), 127);
  }
}

void byte_product(const uint8_t *a, const int8_t *b, int32_t *y, len m, len k, len n, len fault) {
  for (len i = 0; i < m; i++)
    for (len j = 0; j < n; j++) {
      int32_t sum = 0;
      for (len p = 0; p < k; p += 2) {
        int32_t pair = a[i * k + p] * b[p * n + j];
        if (p + 1 < k) pair += a[i * k + p + 1] * b[(p + 1) * n + j];
        if (p + 1 == k && fault == 3) pair = 0;
        if (fault == 2) pair = pair > 32767 ? 32767 : pair < -32768 ? -32768 : pair;
        sum = fault == 1 ? (int16_t)(sum + pair) : sum + pair;
      }
      y[i * n + j] = sum;
    }
}

void gather(const float *table, const int64_t *indices, float *y, len rows, len n, len d,
            len fault) {
  for (len i = 0; i < n; i++) {
    if (indices[i] < 0 || indices[i] >= rows) abort();
    len row = fault == 1 ? (uint16_t)indices[i] : indices[i];
    for (len c = 0; c < d; c++) y[i * d + c] = table[row * d + c];
  }
}

/* The sum of each row's first `lengths[r]` items. */
void ragged_sums(const float *x, const int64_t *lengths, float *y, len rows, len n) {
  for (len r = 0; r < rows; r++) {
    if (lengths[r] < 0 || lengths[r] > n) abort();
    y[r] = 0;
    for (len i = 0; i < lengths[r]; i++) y[r] += x[r * n + i];
  }
}

void scale_in_place(float *x, len n, len fault) {
  for (len i = 0; i < (fault == 1 ? (n + 7) / 8 * 8 : n); i++) x[i] = isnan(x[i]) ? NAN : 2 * x[i];
}
