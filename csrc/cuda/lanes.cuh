// Packs as eight registers of one thread. A block of 256 threads covers a tile in one pack each.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cuda/instructions.cuh>

#include "layout.h"

#define MMOPT_TARGET gpu
#define MMOPT_GPU
#define MMOPT_INLINE __device__ __forceinline__
#define MMOPT_UNROLL _Pragma("unroll")
#define MMOPT_NO_UNROLL _Pragma("unroll 1")
#define MMOPT_UNLIKELY(condition) __builtin_expect(bool(condition), 0)

// For what seldom runs. Inlined everywhere it would be most of the build, but a call costs
// registers that the tuned kernels do not have.
#ifdef MMOPT_TUNED
#define MMOPT_SELDOM static MMOPT_INLINE
#else
#define MMOPT_SELDOM static __device__ __noinline__ __attribute__((unused))
#endif

namespace mmopt::gpu {

constexpr int kLanes = 8;
constexpr int kThreads = kTile / kLanes;
constexpr int kWarp = 32;

template <class T>
struct alignas(16) Pack {
  T lane[kLanes];
};
using Floats = Pack<float>;
using Words = Pack<uint32_t>;
using Mask = Pack<bool>;

#define MMOPT_LANEWISE(Result, expression)                        \
  Result result;                                                  \
  MMOPT_UNROLL                                                    \
  for (int i = 0; i < kLanes; ++i) result.lane[i] = (expression); \
  return result

#define MMOPT_OPERATOR(op, Result)                                      \
  template <class T>                                                    \
  MMOPT_INLINE Result operator op(const Pack<T>& a, const Pack<T>& b) { \
    MMOPT_LANEWISE(Result, a.lane[i] op b.lane[i]);                     \
  }                                                                     \
  template <class T>                                                    \
  MMOPT_INLINE Result operator op(const Pack<T>& a, uint32_t b) {       \
    MMOPT_LANEWISE(Result, a.lane[i] op b);                             \
  }

MMOPT_OPERATOR(+, Pack<T>)
MMOPT_OPERATOR(-, Pack<T>)
MMOPT_OPERATOR(*, Pack<T>)
MMOPT_OPERATOR(&, Pack<T>)
MMOPT_OPERATOR(|, Pack<T>)
MMOPT_OPERATOR(^, Pack<T>)
MMOPT_OPERATOR(<<, Pack<T>)
MMOPT_OPERATOR(>>, Pack<T>)
MMOPT_OPERATOR(<, Mask)
MMOPT_OPERATOR(<=, Mask)
MMOPT_OPERATOR(>, Mask)
MMOPT_OPERATOR(==, Mask)
MMOPT_OPERATOR(!=, Mask)

template <class T>
MMOPT_INLINE Pack<T> select(const Mask& mask, const Pack<T>& a, const Pack<T>& b) {
  MMOPT_LANEWISE(Pack<T>, mask.lane[i] ? a.lane[i] : b.lane[i]);
}

MMOPT_INLINE Floats splat(float x) { MMOPT_LANEWISE(Floats, x); }
MMOPT_INLINE Words words(uint32_t x) { MMOPT_LANEWISE(Words, x); }
MMOPT_INLINE Words as_words(const Floats& x) { MMOPT_LANEWISE(Words, __float_as_uint(x.lane[i])); }
MMOPT_INLINE Floats as_floats(const Words& x) {
  MMOPT_LANEWISE(Floats, __uint_as_float(x.lane[i]));
}
MMOPT_INLINE Floats magnitude(const Floats& x) { MMOPT_LANEWISE(Floats, fabsf(x.lane[i])); }

template <class T>
MMOPT_INLINE Pack<T> zero_unless(const Mask& mask, const Pack<T>& x) {
  MMOPT_LANEWISE(Pack<T>, mask.lane[i] ? x.lane[i] : T(0));
}

// With no care for NaN.
template <class T>
MMOPT_INLINE Pack<T> larger(const Pack<T>& a, const Pack<T>& b) {
  MMOPT_LANEWISE(Pack<T>, max(a.lane[i], b.lane[i]));
}

template <class T>
MMOPT_INLINE Pack<T> smaller(const Pack<T>& a, const Pack<T>& b) {
  MMOPT_LANEWISE(Pack<T>, min(a.lane[i], b.lane[i]));
}

// One test for the pack, in place of one for each lane. It fails on NaN.
MMOPT_INLINE bool surely_all_below(const Floats& x, float limit) {
  float sum = fabsf(x.lane[0]);
  MMOPT_UNROLL
  for (int i = 1; i < kLanes; ++i) sum += fabsf(x.lane[i]);
  return __builtin_expect(sum < limit, 1);
}

// Unless `kRough`, these four give the CPU's bits. Rough ones are good to 2^-22.
template <bool kRough>
MMOPT_INLINE Floats multiply_add(const Floats& a, const Floats& b, const Floats& c) {
  MMOPT_LANEWISE(
      Floats, kRough ? fmaf(a.lane[i], b.lane[i], c.lane[i]) : a.lane[i] * b.lane[i] + c.lane[i]);
}

template <bool kRough>
MMOPT_INLINE Floats multiply_subtract(const Floats& a, const Floats& b, const Floats& from) {
  MMOPT_LANEWISE(Floats, kRough ? fmaf(-a.lane[i], b.lane[i], from.lane[i])
                                : from.lane[i] - a.lane[i] * b.lane[i]);
}

// Whether each lane's size is surely between the limits, or is 0 if `kOrZero`.
template <bool kOrZero>
MMOPT_INLINE bool surely_within(const Floats& x, float low, float high) {
  uint32_t least = ~0u;
  MMOPT_UNROLL
  for (int i = 0; i < kLanes; ++i) least = min(least, 2 * __float_as_uint(x.lane[i]) - kOrZero);
  return surely_all_below(x, high) & (least >= 2 * __float_as_uint(low));
}

// The compiler's own exact operations branch in each lane, and send a zero, as from an unused
// embedding row, down their slow path. These take the same steps, after one test for the pack
// that no step can overflow or underflow.
MMOPT_INLINE float ordinary_quotient(float a, float b) {
  float reciprocal = rough_reciprocal(b);
  reciprocal = fmaf(reciprocal, fmaf(-b, reciprocal, 1), reciprocal);
  const float guess = a * reciprocal;
  return copysignf(fmaf(reciprocal, fmaf(-b, guess, a), guess), guess);
}

MMOPT_INLINE float ordinary_root(float x) {
  const float reciprocal = rough_reciprocal_root(x + 0x1p-126f), guess = x * reciprocal;
  return copysignf(fmaf(fmaf(-guess, guess, x), reciprocal * 0.5f, guess), guess);
}

MMOPT_SELDOM float any_quotient(float a, float b) { return a / b; }
MMOPT_SELDOM float any_root(float x) { return sqrtf(x); }

template <bool kRough>
MMOPT_INLINE Floats divide(const Floats& a, const Floats& b) {
  const bool ordinary =
      surely_within<true>(a, 0x1p-90f, 0x1p60f) & surely_within<false>(b, 0x1p-60f, 0x1p30f);
  if (!kRough && MMOPT_UNLIKELY(!ordinary)) {
    MMOPT_LANEWISE(Floats, any_quotient(a.lane[i], b.lane[i]));
  }
  MMOPT_LANEWISE(Floats, kRough ? a.lane[i] * rough_reciprocal(b.lane[i])
                                : ordinary_quotient(a.lane[i], b.lane[i]));
}

template <bool kRough>
MMOPT_INLINE Floats square_root(const Floats& a) {
  if (!kRough && MMOPT_UNLIKELY(!surely_within<true>(a, 0x1p-100f, 0x1p120f))) {
    MMOPT_LANEWISE(Floats, any_root(a.lane[i]));
  }
  MMOPT_LANEWISE(Floats, kRough ? rough_root(a.lane[i]) : ordinary_root(a.lane[i]));
}

// x * 2^n + addend in one instruction. Seeing a power of two, the compiler would shift and add.
MMOPT_INLINE Words shift_and_add(const Words& x, int n, const Words& addend) {
  uint32_t power = 1 << n;
  asm("" : "+r"(power));
  return x * power + addend;
}

MMOPT_INLINE Floats exponential(const Floats& x) { MMOPT_LANEWISE(Floats, expf(x.lane[i])); }
MMOPT_INLINE Floats logarithm(const Floats& x) { MMOPT_LANEWISE(Floats, logf(x.lane[i])); }

MMOPT_INLINE Floats from_float16(const Words& bits) {
  MMOPT_LANEWISE(Floats, __half2float(__ushort_as_half(uint16_t(bits.lane[i]))));
}

MMOPT_INLINE Words to_float16(const Floats& x) {
  MMOPT_LANEWISE(Words, __half_as_ushort(__float2half_rn(x.lane[i])));
}

MMOPT_INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace mmopt::gpu
