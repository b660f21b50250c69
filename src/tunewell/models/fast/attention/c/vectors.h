/* The widest vectors of this CPU, and rows of fp32 or bf16 read into them. */

#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { ROUNDS = 4 };
#define LANE (ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
#define MAX _mm512_max_ps
#define WIDENED(x) _mm512_cvtepu16_epi32((__m256i)(x))
#elif defined(__AVX2__) && defined(__FMA__)
enum { ROUNDS = 3 };
#define LANE (ints){0, 1, 2, 3, 4, 5, 6, 7}
#define MAX _mm256_max_ps
#define WIDENED(x) _mm256_cvtepu16_epi32((__m128i)(x))
#else
#error "Needs AVX2"
#endif
enum { LANES = 1 << ROUNDS };

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
#define AT(address) (*(floats *)(address))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

/* A contiguous tensor, as in compiled.py. One that is left out has no address. */
typedef struct {
    void *address;
    long bf16;
} Tensor;

INLINE long up(long value, long unit) { return (value + unit - 1) / unit * unit; }
INLINE long least(long a, long b) { return a < b ? a : b; }

INLINE floats where(ints chosen, floats a, floats b) {
    return (floats)((chosen & (ints)a) | (~chosen & (ints)b));
}

/* To the nearest, and a tie to the even one, as torch rounds. */
INLINE halves rounded(floats x) {
#ifdef __AVX512BF16__
    return (halves)_mm512_cvtneps_pbh(x);
#else
    floats near = (floats)((bits)x + 0x7FFF + ((bits)x >> 16 & 1));
    return __builtin_convertvector((bits)where(x == x, near, (floats){0} + NAN) >> 16, halves);
#endif
}

/* Both touch no more than `left` values. The lanes beyond them are read as 0. */
INLINE floats load(Tensor from, long at, long left) {
    long size = from.bf16 ? 2 : 4;
    char *place = (char *)from.address + at * size, rim[sizeof(floats)];
    if (__builtin_expect(left < LANES, 0))
        place = memcpy(memset(rim, 0, sizeof rim), place, left * size);
    return from.bf16 ? (floats)((bits)WIDENED(*(halves *)place) << 16) : AT(place);
}

INLINE void store(Tensor to, long at, long left, floats x) {
    long size = to.bf16 ? 2 : 4;
    char *goal = (char *)to.address + at * size, rim[sizeof(floats)];
    char *place = left < LANES ? rim : goal;
    if (to.bf16) *(halves *)place = rounded(x);
    else AT(place) = x;
    if (__builtin_expect(left < LANES, 0)) memcpy(goal, rim, left * size);
}

/* These two give their result in every lane. */
INLINE floats total(floats x) {
    UNROLLED for (int n = 0; n < ROUNDS; n++) x += __builtin_shuffle(x, LANE ^ 1 << n);
    return x;
}

INLINE floats highest(floats x) {
    UNROLLED for (int n = 0; n < ROUNDS; n++) x = MAX(x, __builtin_shuffle(x, LANE ^ 1 << n));
    return x;
}

/* For x <= 0, as 2^n * e^rest. Tiny results become 0, since subnormal numbers are slow. */
INLINE floats exponential(floats x) {
    const float rounder = 3 << 22; /* adding it leaves a whole number in the lowest bits */
    floats shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    floats rest = x - n * (float)M_LN2, series = rest * (1.f / 5040) + 1.f / 720;
    series = ((series * rest + 1.f / 120) * rest + 1.f / 24) * rest + 1.f / 6;
    series = ((series * rest + 0.5f) * rest + 1) * rest + 1;
    return where(x < -40, (floats){0}, series * (floats)(((bits)shifted + 127) << 23));
}
