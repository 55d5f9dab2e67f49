// The operations of the rule language that need nothing of the target.
//
// The headers in core/ are compiled once per target, after that target's own, which supply the
// packs `Floats`, `Words` and `Mask`, a `Walk` that places a worker's packs within a tile, the
// loads and stores, sums, and the `Pool`.
#pragma once

#include <cmath>

namespace mmopt::MMOPT_TARGET {

#ifdef MMOPT_GPU
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

// An array of n items. C++ has none of length 0.
template <class T, int n>
using ArrayOf = T[n ? n : 1];

MMOPT_INLINE double select(bool condition, double a, double b) { return condition ? a : b; }

// NaN wins from either side, as in torch; fmax would hide it.
template <class Real>
MMOPT_INLINE Real maximum(Real a, Real b) {
  return select((a > b) | (a != a), a, b);
}

template <class Real>
MMOPT_INLINE Real minimum(Real a, Real b) {
  return select((a < b) | (a != a), a, b);
}

MMOPT_INLINE double sign(double x) { return (x > 0) - (x < 0); }

MMOPT_INLINE Floats sign(Floats x) {
  return select(x > splat(0), splat(1), select(x < splat(0), splat(-1), splat(0)));
}

MMOPT_INLINE Words magnitude_bits(Floats x) { return as_words(x) & words(0x7FFFFFFF); }

MMOPT_INLINE Floats not_a_number() { return as_floats(words(0x7FC00000)); }

}  // namespace mmopt::MMOPT_TARGET
