// From float32 to 16 bits and back. A bfloat16 is the high half of its word, whatever the low half
// holds; a float16 is the low half.
#pragma once

#include "core/math.h"
#include "layout.h"

namespace mmopt::MMOPT_TARGET {

// A counter-based generator, so the bits depend on no thread count, rank or call history. For a
// fixed counter it is a bijection of the key, which makes each element's draws uniform over steps.
template <class Word>
MMOPT_INLINE constexpr Word scramble(Word counter, uint32_t key) {
  Word x = (counter ^ (counter >> 16)) * uint32_t(Noise::kFirst) ^ key;
  x = (x ^ (x >> 15)) * uint32_t(Noise::kSecond);
  return x ^ (x >> 16);
}

// Each eight elements of a tile have a hash. A GPU thread works out its own where it needs it. On a
// CPU that would be a third of the instructions, so it makes them beforehand, a pack at a time.
class Hashes {
 public:
#ifdef MMOPT_GPU
  MMOPT_INLINE Hashes(const Walk&, uint32_t /*key*/) {}

  MMOPT_INLINE Words of(const Cursor& at, uint32_t key) const {
    return words(scramble(uint32_t(at.first >> 3), key + uint32_t(at.first >> 35)));
  }
#else
  MMOPT_INLINE Hashes(const Walk& walk, uint32_t key) {
    const int64_t first = walk.at(0).first;
    for (int i = 0; i * 8 < walk.packs() * kLanes; i += kLanes) {
      const Words counters = lane_numbers() + uint32_t((first >> 3) + i);
      const Words pack = scramble(counters, key + uint32_t(first >> 35));
      std::memcpy(table_ + i, &pack, sizeof(pack));
    }
  }

  MMOPT_INLINE Words of(const Cursor& at, uint32_t /*key*/) const {
    const uint32_t* own = table_ + at.within_tile / 8;
    return kLanes <= 8 ? words(own[0]) : select(lane_numbers() < 8, words(own[0]), words(own[1]));
  }

 private:
  uint32_t table_[kTile / 8];
#endif
};

// Successive 16-bit draws for a pack: the parameter takes the first, and each slot one more.
// Eight elements share one hash, and each multiplies it by odd numbers of its own. A product is
// uniform, so its two halves are two independent draws.
class Draws {
 public:
  MMOPT_INLINE Draws(const Cursor& at, Words hash) : at_(at), hash_(hash) {}

  MMOPT_INLINE Words take(int draw) const {
    const Words product = hash_ * at_.within_eight([draw](int place) {
      return scramble(uint32_t(draw / 2 * 8 + place), Noise::kStride) | 1;
    });
    return draw % 2 ? product & words(0xFFFF) : product >> 16;
  }

 private:
  const Cursor at_;
  const Words hash_;
};

// NaN is quiet here, so it survives being truncated.
MMOPT_INLINE Words add_unless_nan(Floats x, Words addend) {
  return select(x == x, as_words(x) + addend, as_words(x));
}

MMOPT_INLINE Words to_bfloat16(Floats x) {
  return add_unless_nan(x, words(0x7FFF) + ((as_words(x) >> 16) & words(1)));
}

// No noise from the largest bfloat16 up: it alone must not make a value infinite.
MMOPT_INLINE Words to_bfloat16(Floats x, Words noise) {
  constexpr float kLargest = 0x1.FEp127f;
  if (surely_all_below(x, kLargest)) return as_words(x) + noise;
  return as_words(x) + zero_unless(magnitude(x) < splat(kLargest), noise);
}

// Subnormals are first moved into the lowest normal binade, whose spacing they share.
MMOPT_INLINE Words to_float16(Floats x, Words noise) {
  const Floats size = magnitude(x);
  const Floats shift = select(size < splat(0x1p-14f), splat(0x1p-14f), splat(0));
  const Floats snapped = as_floats((as_words(size + shift) + (noise >> 3)) & words(~0x1FFFu));
  const Words sign_bit = as_words(x) & words(0x80000000);
  const Floats rounded = as_floats(as_words(snapped - shift) | sign_bit);
  return to_float16(select(size < splat(65504), rounded, x));
}

// A float32 master is the nearest bfloat16 plus its own low half, read as signed. Ties go away from
// zero, because ties to even would need a 17th bit.
MMOPT_INLINE Words high_half(Floats x) { return add_unless_nan(x, words(0x8000)); }

// Zero, inf and NaN take no low half: after an outside edit it could turn one into another.
MMOPT_INLINE Floats join_halves(Floats visible, Words low) {
  const Mask ordinary = (magnitude_bits(visible) - words(1)) < words(0x7F7F0000);
  const Words offset = (low ^ words(0x8000)) - words(0x8000);
  return as_floats(as_words(visible) + zero_unless(ordinary, offset));
}

}  // namespace mmopt::MMOPT_TARGET
