// Sums, extremes and the pool, where one thread has the whole tile.
#pragma once

#include "cpu/memory.h"

namespace mmopt::MMOPT_TARGET {

constexpr int kBlockPacks = kBlock / kLanes;
constexpr int kBatch = 2;  // members whose gradients are pooled in one loop

MMOPT_INLINE bool is_first_worker() { return true; }

template <class Choose>
MMOPT_INLINE uint32_t across_lanes(Words x, const Choose& choose) {
  using Four = uint32_t __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof(x));
  Four four = parts[0];
  MMOPT_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) four = choose(four, parts[i]);
  four = choose(four, Four{four[2], four[3], four[0], four[1]});
  return choose(four, Four{four[1], four[0], four[3], four[2]})[0];
}

MMOPT_INLINE uint32_t largest_in_block(Words x) {
  return across_lanes(x, [](auto a, auto b) { return larger(a, b); });
}

MMOPT_INLINE uint32_t smallest_in_block(Words x) {
  return across_lanes(x, [](auto a, auto b) { return smaller(a, b); });
}

MMOPT_INLINE uint32_t sum_in_block(Words x) {
  return across_lanes(x, [](auto a, auto b) { return a + b; });
}

// Adds in 16 lanes whatever the instruction set, so that all give the same bits: in float for 256
// values at a time and in double beyond, which keeps the sum of 1e8 equal values within 1e-6.
class Sum {
 public:
  MMOPT_INLINE void add(Floats x) {
    const Floats next = recent_[0] + x;
    MMOPT_UNROLL
    for (int i = 1; i < kParts; ++i) recent_[i - 1] = recent_[i];
    recent_[kParts - 1] = next;
    if (++count_ % (16 * kParts) == 0) carry();
  }

  MMOPT_INLINE double total() {
    while (count_ % kParts) add(splat(0));
    carry();
    return (totals_[0][0] + totals_[1][0]) + (totals_[0][1] + totals_[1][1]);
  }

 private:
  static constexpr int kParts = 16 / kLanes;
  using Four = float __attribute__((vector_size(16)));
  using Two = double __attribute__((vector_size(16)));

  MMOPT_INLINE void carry() {
    Floats parts[kParts];
    MMOPT_UNROLL
    for (int i = 0; i < kParts; ++i) parts[i] = recent_[i], recent_[i] = Floats{};
    Four fours[4];
    std::memcpy(fours, parts, sizeof(fours));
    const Four four = (fours[0] + fours[2]) + (fours[1] + fours[3]);
    totals_[0] += Two{four[0], four[1]}, totals_[1] += Two{four[2], four[3]};
  }

  Floats recent_[kParts] = {};
  Two totals_[2] = {};
  unsigned count_ = 0;
};

// The weighted sum over a bucket's members that sharing and sync blend toward. It holds no member's
// values: the cache does that.
class Pool {
 public:
  float weight;
  int members;

  MMOPT_INLINE void start_gradients(const Walk& walk) {
    weight = 0, members = 0;
    for (int pack = 0; pack < walk.packs(); ++pack) sum_[pack] = splat(0);
  }

  MMOPT_INLINE void start_weights(const Walk& walk) {
    start_gradients(walk);
    for (int pack = 0; pack < walk.packs(); ++pack) importance_[pack] = splat(0);
  }

  MMOPT_INLINE void combine_gradients(const Walk&) {}
  MMOPT_INLINE void combine_weights(const Walk&) {}
  MMOPT_INLINE Floats& sum(int pack) { return sum_[pack]; }
  MMOPT_INLINE Floats& importance(int pack) { return importance_[pack]; }
  MMOPT_INLINE void set_target(int pack, Floats value) { target_[pack] = value; }
  MMOPT_INLINE Floats target(int pack) const { return target_[pack]; }

  MMOPT_INLINE bool holds(int /*turn*/) const { return false; }
  MMOPT_INLINE void hold(int /*turn*/, Floats /*value*/) {}
  MMOPT_INLINE Floats held(int /*turn*/) const { return splat(0); }

 private:
  Floats sum_[kTile / kLanes], importance_[kTile / kLanes], target_[kTile / kLanes];
};

}  // namespace mmopt::MMOPT_TARGET
