// The two 8-bit formats; docs/8-bit.md defines them. Each kBlock codes have one `range`.
//
// Both keep the top bits of a float32, less a base, so rounding is an integer addition of noise,
// and every value is exactly a bfloat16. NaN and inf have codes of their own, and stay out of the
// range. A bit of the range says that the block has one, so other blocks pay nothing for them.
//
// A block with an outlier trades bits of mantissa for reach: see `bits_to_trade`.
#pragma once

#include "core/math.h"
#include "layout.h"

namespace mmopt::MMOPT_TARGET {

constexpr uint32_t kInfinityBits = 0x7F800000, kLeastNormalBits = 0x00800000;

// A GPU shifts and masks at half the rate at which it multiplies, and picks any byte for free. So
// there a code is made in the top byte of its word. The results are the same.
#ifdef MMOPT_GPU
constexpr int kCodePlace = 24;

MMOPT_INLINE Words to_code(Words bits, uint32_t base, int dropped, Words noise) {
  return shift_and_add(bits, 24 - dropped, (noise << 8) - words(base << (24 - dropped)));
}

// A signed code is a float32 with its exponent cut short, and subnormals cost nothing here.
MMOPT_INLINE Floats from_signed_code(const Raw& raw, Words unit, int dropped) {
  const Words bits = shift_and_add(signed_low8(raw), dropped, words(0));
  return as_floats(bits & (0x80000000 | 0x7F << dropped)) * splat(0x1p127f) * as_floats(unit);
}

MMOPT_INLINE Words zero_with(Words size, Words x) { return zero_unless(size != words(0), x); }
#else
constexpr int kCodePlace = 0;

MMOPT_INLINE Words shift_and_add(Words x, int n, Words addend) { return (x << n) + addend; }

MMOPT_INLINE Words to_code(Words bits, uint32_t base, int dropped, Words noise) {
  return (bits - words(base) + (noise << (dropped - 16))) >> dropped;
}

MMOPT_INLINE Floats from_signed_code(const Raw& raw, Words unit, int dropped) {
  const Words code = low8(raw);
  const Floats moved = as_floats(((code & words(0x7F)) << dropped) + unit);
  const Floats above = moved - as_floats(unit);
  return as_floats(as_words(smaller(moved, above + above)) | ((code << 24) & words(0x80000000)));
}
#endif

MMOPT_INLINE Words placed(uint32_t code) { return words(code << kCodePlace); }

// The bit patterns of a block's smallest size other than 0 and of its largest finite one.
struct Extent {
  uint32_t least, most;
  uint32_t special;  // Codes::kSpecial, if it has a NaN or an inf
};

// For second moments: 0 is exactly 0, and the codes up to kTop are evenly spaced bit patterns that
// end at the block's largest value. What lies below them becomes 1, so an update errs on the small
// side.
struct PositiveCodes {
  static constexpr uint32_t kReach = Codes::kPositiveReach;

  // A negative number would be no second moment: its bits are beyond kInfinityBits, as NaN's are.
  static MMOPT_INLINE Words size_of(Floats x) { return as_words(x + splat(0)); }

  static MMOPT_INLINE uint32_t range_of(const Extent& extent, int traded) {
    const uint32_t least = extent.least < kLeastNormalBits ? kLeastNormalBits : extent.least;
    const uint32_t most = extent.most < least ? least : extent.most;
    // One bit fewer is dropped for each shift at which the codes would still reach down to `least`.
    int shift = Codes::kDropped;
    MMOPT_UNROLL
    for (int s = 16; s < Codes::kDropped; ++s) {
      shift -= (most - 1 - (least >> s << s) - ((Codes::kTop - 1) << s)) >> 31;
    }
    if (traded) shift = Codes::kDropped + traded;
    return ((((most + (1 << shift) - 1) >> shift) - Codes::kTop) << shift) | shift;
  }

  // A second moment that is raised stays too large for thousands of steps. So the elements that
  // have no gradient in this step keep the reach that they had, and get any after a spike.
  static MMOPT_INLINE int traded_for_idle(uint32_t old_range, uint32_t most) {
    const int shift = old_range & Codes::kShift;
    const uint32_t old_most = (old_range & ~0xFFFFu) + (Codes::kTop << shift);
    return most > old_most + Codes::kSpike ? Codes::kMostTraded : shift - Codes::kDropped;
  }

  static MMOPT_INLINE Words encode(Floats x, uint32_t range, Words noise) {
    const int shift = range & Codes::kShift;
    const uint32_t base = range & ~0xFFFFu, first = base + (1 << shift);
    const uint32_t floor = int32_t(first) < int32_t(kLeastNormalBits) ? kLeastNormalBits : first;
    const Words size = size_of(x);
    const Words code = zero_with(size, to_code(larger(size, words(floor)), base, shift, noise));
    if (!MMOPT_UNLIKELY(range & Codes::kSpecial)) return code;
    const Mask infinite = size == words(kInfinityBits);
    return select(size < words(kInfinityBits), code,
                  select(infinite, placed(Codes::kInfinity), placed(Codes::kNan)));
  }

  static MMOPT_INLINE Floats decode(const Raw& raw, uint32_t range) {
    const Words code = low8(raw);
    const Words bits = shift_and_add(code, range & Codes::kShift, words(range & ~0xFFFFu));
    const Floats x = as_floats(zero_with(code, bits));
    if (!MMOPT_UNLIKELY(range & Codes::kSpecial)) return x;
    const Floats finite = select(code == words(Codes::kNan), not_a_number(), x);
    return select(code == words(Codes::kInfinity), as_floats(words(kInfinityBits)), finite);
  }
};

// For all else: a sign, four bits of exponent and three of mantissa, with subnormals below twice
// the block's `unit`. Moving those into the binade of the unit lets one addition round them too.
struct SignedCodes {
  static constexpr uint32_t kReach = Codes::kSignedReach;

  static MMOPT_INLINE Words size_of(Floats x) { return as_words(magnitude(x)); }

  // The unit is at least 2^-123, so that the smallest code is a normal float32.
  static MMOPT_INLINE uint32_t range_of(const Extent& extent, int traded) {
    const int top = (extent.most + (1 << (Codes::kDropped + traded)) - 1) >> 23;
    const int exponent = top + 1 - (16 << traded);
    return uint32_t(exponent < 4 ? 4 : exponent) << 23 | traded;
  }

  // The elements that have no gradient in this step keep the reach that they had.
  static MMOPT_INLINE int traded_for_idle(uint32_t old_range, uint32_t /*most*/) {
    return old_range & Codes::kShift;
  }

  static MMOPT_INLINE int dropped(uint32_t range) {
    return Codes::kDropped + (range & Codes::kShift);
  }

  static MMOPT_INLINE Words encode(Floats x, uint32_t range, Words noise) {
    const uint32_t unit = range & ~0xFFFFu;
    const Floats size = magnitude(x);
    const Floats moved = multiply_add<true>(size, splat(0.5f), as_floats(words(unit)));
    const Words bare = to_code(as_words(larger(size, moved)), unit, dropped(range), noise);
    const Words code = bare | ((as_words(x) >> (24 - kCodePlace)) & placed(0x80));
    if (!MMOPT_UNLIKELY(range & Codes::kSpecial)) return code;
    const Words finite = zero_unless((bare >> kCodePlace) != words(0), code);
    return select(size < as_floats(words(kInfinityBits)), finite, placed(Codes::kSignedNan));
  }

  static MMOPT_INLINE Floats decode(const Raw& raw, uint32_t range) {
    const Floats x = from_signed_code(raw, words(range & ~0xFFFFu), dropped(range));
    if (!MMOPT_UNLIKELY(range & Codes::kSpecial)) return x;
    return select(low8(raw) == words(Codes::kSignedNan), not_a_number(), x);
  }
};

// Of a block, of which this worker holds `packs`. Lanes beyond the tensor hold 0.
template <class Codec, bool kWantsLeast, class Values>
MMOPT_INLINE Extent extent_of(const Values& value, int packs) {
  // Less one, 0 is the largest word, and so is left out of the minimum.
  Words below_least = words(~0u), most = words(0);
  for (int i = 0; i < packs; ++i) {
    const Words size = Codec::size_of(value(i));
    below_least = smaller(below_least, size - words(1)), most = larger(most, size);
  }
  uint32_t top = largest_in_block(most), special = 0;
  if (top >= kInfinityBits) {
    most = words(0), special = Codes::kSpecial;
    for (int i = 0; i < packs; ++i) {
      const Words size = Codec::size_of(value(i));
      most = larger(most, zero_unless(size < words(kInfinityBits), size));
    }
    top = largest_in_block(most);
  }
  const uint32_t least = kWantsLeast ? smallest_in_block(below_least) : top;
  return {least < top ? least + 1 : top, top, special};
}

// Each traded bit of mantissa doubles the reach below the block's largest value. It is traded if
// at least as many elements lie beyond the reach as within it. One whose gradient is 0 may be dead,
// and is then only decaying, so it counts toward no more than `for_idle` bits.
template <class Codec, class Values, class Gradients>
MMOPT_INLINE int bits_to_trade(const Values& value, const Gradients& grad, int packs, uint32_t most,
                               int for_idle) {
  int traded = 0;
  MMOPT_NO_UNROLL
  for (; traded < Codes::kMostTraded && most > Codec::kReach << traded; ++traded) {
    const Words floor = words(most - (Codec::kReach << traded));
    Words votes = words(0);
    for (int i = 0; i < packs; ++i) {
      const Words size = Codec::size_of(value(i));
      const Words voice = magnitude_bits(grad(i)) | words(traded < for_idle);
      votes = votes + select(size < floor, smaller(smaller(size, voice), words(1)), words(~0u));
    }
    if (int32_t(sum_in_block(votes)) < 0) break;
  }
  return traded;
}

}  // namespace mmopt::MMOPT_TARGET
