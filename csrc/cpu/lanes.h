// Packs as SIMD registers. The build compiles this once per instruction set, each in a namespace of
// its own, so the linker cannot hand one set's inline function to another.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "layout.h"

#ifdef __OPTIMIZE__
#define MMOPT_INLINE inline __attribute__((always_inline))
#else
#define MMOPT_INLINE inline
#endif
#define MMOPT_UNROLL _Pragma("GCC unroll 32")
#define MMOPT_NO_UNROLL
#define MMOPT_UNLIKELY(condition) __builtin_expect(bool(condition), 0)

namespace mmopt::MMOPT_TARGET {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));

MMOPT_INLINE Words words(uint32_t x) { return x + Words{}; }
MMOPT_INLINE Floats splat(float x) { return x - Floats{}; }  // x + 0 would not fold, for -0's sake
MMOPT_INLINE Words as_words(Floats x) { return (Words)x; }
MMOPT_INLINE Floats as_floats(Words x) { return (Floats)x; }
MMOPT_INLINE Floats select(Mask mask, Floats a, Floats b) { return mask ? a : b; }
MMOPT_INLINE Words select(Mask mask, Words a, Words b) { return mask ? a : b; }

// AVX-512 can mask an operation for free, but takes two to make a mask a vector and apply that.
MMOPT_INLINE Words zero_unless(Mask mask, Words x) {
  return kLanes == 16 ? select(mask, x, Words{}) : x & (Words)mask;
}

// 0 where `size` is 0, and otherwise `x`, unless the size's top bit is set.
MMOPT_INLINE Words zero_with(Words size, Words x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (Words)_mm256_sign_epi32((__m256i)x, (__m256i)size);
#else
  return zero_unless(size != 0, x);
#endif
}

MMOPT_INLINE Floats zero_unless(Mask mask, Floats x) { return (Floats)zero_unless(mask, (Words)x); }
MMOPT_INLINE Floats magnitude(Floats x) { return as_floats(as_words(x) & 0x7FFFFFFF); }
MMOPT_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// Of Floats or Words, with no care for NaN.
template <class Pack>
MMOPT_INLINE Pack larger(Pack a, Pack b) {
  return a > b ? a : b;
}

template <class Pack>
MMOPT_INLINE Pack smaller(Pack a, Pack b) {
  return a < b ? a : b;
}

// A mask costs no more here than the test that would spare it.
MMOPT_INLINE bool surely_all_below(Floats /*x*/, float /*limit*/) { return false; }

// The CPU is never rough: FMA and approximate roots differ between instruction sets and makers, and
// replicas on unlike machines must stay equal to the bit.
template <bool kRough>
MMOPT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return a * b + c;
}

template <bool kRough>
MMOPT_INLINE Floats multiply_subtract(Floats a, Floats b, Floats from) {
  return from - a * b;
}

template <bool kRough>
MMOPT_INLINE Floats divide(Floats a, Floats b) {
  return a / b;
}

template <bool kRough>
MMOPT_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

template <class Lane>
MMOPT_INLINE Words from_lanes(const Lane& lane) {
  Words result;
  MMOPT_UNROLL
  for (int i = 0; i < kLanes; ++i) result[i] = lane(i);
  return result;
}

MMOPT_INLINE Words lane_numbers() {
  return from_lanes([](int i) { return i; });
}

}  // namespace mmopt::MMOPT_TARGET
