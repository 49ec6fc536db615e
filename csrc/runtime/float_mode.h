/* How a thread rounds, and whether it flushes denormals. Each thread has its own, and a result must
 * not depend on which of them computed it, so workers take the caller's while they work for it. */
#pragma once
#include <stdint.h>

typedef uint64_t float_mode;

#ifdef __x86_64__
#include <xmmintrin.h>
static inline float_mode get_float_mode(void) { return _mm_getcsr() & ~0x3f; /* less the flags */ }
static inline void set_float_mode(float_mode mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
static inline float_mode get_float_mode(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void set_float_mode(float_mode mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode)); }
#else
#include <fenv.h>
static inline float_mode get_float_mode(void) { return fegetround(); }
static inline void set_float_mode(float_mode mode) { fesetround(mode); }
#endif

static inline float_mode swap_float_mode(float_mode mode) {
    const float_mode previous = get_float_mode();
    if (previous != mode) set_float_mode(mode);
    return previous;
}
