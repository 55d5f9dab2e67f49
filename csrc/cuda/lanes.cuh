// Packs as eight registers of one thread. A block of 256 threads covers a tile in one pack each.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cuda/instructions.cuh>

#include "layout.h"

#define MMOPT_TARGET gpu
#define MMOPT_INLINE __device__ __forceinline__
#define MMOPT_UNROLL _Pragma("unroll")
#define MMOPT_NO_UNROLL _Pragma("unroll 1")
#define MMOPT_UNLIKELY(condition) __builtin_expect(bool(condition), 0)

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

// The exact operations would take a zero, as from an unused embedding row, down their slow path.
template <bool kRough>
MMOPT_INLINE Floats divide(const Floats& a, const Floats& b) {
  const auto exact = [](float x, float y) { return (x == 0 ? x : 1) * ((x == 0 ? 1 : x) / y); };
  MMOPT_LANEWISE(Floats,
                 kRough ? a.lane[i] * rough_reciprocal(b.lane[i]) : exact(a.lane[i], b.lane[i]));
}

template <bool kRough>
MMOPT_INLINE Floats square_root(const Floats& a) {
  const auto exact = [](float x) { return (x == 0 ? x : 1) * sqrtf(x == 0 ? 1 : x); };
  MMOPT_LANEWISE(Floats, kRough ? rough_root(a.lane[i]) : exact(a.lane[i]));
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
