/* The contract between the runtime and the kernels. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "api.h"

/* An operand as one call has it. Strides count items. One that is absent has no item size. */
typedef struct {
    int type, ndim;
    int64_t itemsize, shape[MAX_DIMS], stride[MAX_DIMS];
} tensor;

typedef struct {
    const void *options;
    const tensor *operands;
    const int64_t *sizes;
    int operand_count, size_count, threads;
} request;

typedef struct {
    int64_t tasks, scratch_bytes; /* the scratch is for each thread */
    int64_t grains; /* if the work may be light: roughly how many times GRAIN items' worth it is */
} effort;

typedef struct {
    char *scratch;
    int alarmed; /* a task sets this to have the next guarded steps run */
    int faulted; /* a task sets these three for an index that is out of range */
    int64_t index, length;
} worker;

/* `prepare` fills in zeroed parameters whenever sizes change, and sees no data. `task` does one
 * numbered part of the work. Tasks write disjoint memory and do not depend on the thread that runs
 * them, so a result has the same bits whatever the scheduling. */
typedef struct {
    effort (*prepare)(const request *request, void *params);
    void (*task)(const void *params, char *const *operands, int64_t task, worker *worker);
    size_t params_bytes, bytes_per_operand;
} kernel;

extern int ops_wide; /* whether the AVX2 kernels' products use AVX-512 */
extern const kernel *const ops_portable_kernels[KERNELS];
extern const kernel *const ops_neon_kernels[KERNELS];
extern const kernel *const ops_avx2_kernels[KERNELS];
extern const kernel *const ops_avx512_kernels[KERNELS]; /* null where AVX2's is used */
