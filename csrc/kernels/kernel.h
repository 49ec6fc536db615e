/* The contract between the runtime and the kernels. */
#pragma once
#include <sched.h>
#include <stdatomic.h>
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
    int together;   /* each task would like a thread to itself, so that they can wait for each other
                     */
} effort;

typedef struct {
    char *scratch;
    int together; /* whether they have got that */
    int alarmed;  /* a task sets this to have the next guarded steps run */
    int faulted;  /* a task sets these three for an index that is out of range */
    int64_t index, length;
} worker;

/* Adds to a counter, and waits until that reaches `count`. Returns whether it added the last.
 * OpenMP's barrier sleeps after a short spin, and waking costs more than many steps take. */
static inline int wait_for(atomic_llong *arrived, int64_t own, int64_t count) {
    if (own && atomic_fetch_add(arrived, own) + own == count) return 1;
    for (int spins = 0; atomic_load_explicit(arrived, memory_order_acquire) < count; spins++) {
        if (spins > 2000) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    return 0;
}

/* `prepare` fills in zeroed parameters whenever sizes change, and sees no data. `task` does one
 * numbered part of the work. Tasks write disjoint memory and do not depend on the thread that runs
 * them, so a result has the same bits whatever the scheduling. */
typedef struct {
    effort (*prepare)(const request *request, void *params);
    void (*task)(const void *params, char *const *operands, int64_t task, worker *worker);
    size_t params_bytes, bytes_per_operand;
} kernel;

extern int ops_dots; /* whether kernels use an instruction that sums four products of bytes */
/* Older compilers come with assemblers that lack the AVX2 form of that. */
#define KNOWS_AVX_VNNI (__GNUC__ >= 11 || __clang_major__ >= 19)
extern const kernel *const ops_portable_kernels[KERNELS];
extern const kernel *const ops_neon_kernels[KERNELS];
extern const kernel *const ops_avx2_kernels[KERNELS];
extern const kernel *const ops_avx512_kernels[KERNELS]; /* null where AVX2's is used */
