// The weighted sum over a bucket's members that sharing and sync blend toward.
//
// Each thread adds up its own members in registers, and the groups' sums meet in shared memory. A
// thread's first kBatch members wait there too, so that each array crosses the bus once.
#pragma once

#include "cuda/memory.cuh"

namespace mmopt::gpu {

constexpr int kBatch = 4;  // 45 KB in all, so that four blocks fit a multiprocessor

class Pool {
 public:
  float weight;
  int members;

  MMOPT_INLINE void start_gradients(const Walk&) { weight = 0, members = 0, sum_ = splat(0); }
  MMOPT_INLINE void start_weights(const Walk& walk) {
    start_gradients(walk), importance_ = splat(0);
  }

  MMOPT_INLINE void combine_gradients(const Walk& walk) { combine(walk, sum_, true); }

  MMOPT_INLINE void combine_weights(const Walk& walk) {
    combine(walk, sum_, true);
    combine(walk, importance_, false);
  }

  MMOPT_INLINE Floats& sum(int /*pack*/) { return sum_; }
  MMOPT_INLINE Floats& importance(int /*pack*/) { return importance_; }
  MMOPT_INLINE void set_target(int /*pack*/, const Floats& value) { shared().own.put(value); }
  MMOPT_INLINE Floats target(int /*pack*/) const { return shared().own.get(); }

  MMOPT_INLINE bool holds(int turn) const { return turn < kBatch; }
  MMOPT_INLINE void hold(int turn, const Floats& value) { shared().held[turn].put(value); }
  MMOPT_INLINE Floats held(int turn) const { return shared().held[turn].get(); }

 private:
  // A pack for each thread, as two planes of four floats, which a warp reads without conflicts.
  struct alignas(16) Packs {
    float planes[2][4 * kThreads];

    MMOPT_INLINE void put(const Floats& x) {
      const Words bits = as_words(x);
      MMOPT_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint32_t* four = bits.lane + 4 * half;
        *reinterpret_cast<uint4*>(planes[half] + 4 * threadIdx.x) =
            make_uint4(four[0], four[1], four[2], four[3]);
      }
    }

    MMOPT_INLINE Floats get() const { return joined(planes[0], 4 * kThreads, threadIdx.x); }
  };

  struct Shared {
    Packs held[kBatch], own;
    alignas(16) float total[kTile / 2];
    float weights[kWarp + 1];
    int members[kWarp + 1];
  };

  static MMOPT_INLINE Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  static MMOPT_INLINE Floats joined(const float* planes, int plane, int lane) {
    const uint4 low = *reinterpret_cast<const uint4*>(planes + 4 * lane);
    const uint4 high = *reinterpret_cast<const uint4*>(planes + plane + 4 * lane);
    return as_floats({low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w});
  }

  // Adds `x` over the groups, in their order. Every thread of the block must call this.
  MMOPT_INLINE void combine(const Walk& walk, Floats& x, bool with_counts) {
    const int groups = walk.member_stride(), plane = 4 * walk.width();
    if (groups == 1) return;
    Shared& s = shared();
    s.own.put(x);
    if (with_counts && walk.lane_in_group() == 0) {
      s.weights[walk.first_member()] = weight, s.members[walk.first_member()] = members;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < 2 * plane; i += kThreads) {
      const float* column = s.own.planes[i >= plane] + (i & (plane - 1));
      float total = 0;
      for (int group = 0; group < groups; ++group) total += column[group * plane];
      s.total[i] = total;
    }
    if (with_counts && threadIdx.x == kThreads - 1) {
      weight = 0, members = 0;
      for (int group = 0; group < groups; ++group) {
        weight += s.weights[group], members += s.members[group];
      }
      s.weights[kWarp] = weight, s.members[kWarp] = members;
    }
    __syncthreads();
    x = joined(s.total, plane, walk.lane_in_group());
    if (with_counts) weight = s.weights[kWarp], members = s.members[kWarp];
  }

  Floats sum_, importance_;
};

}  // namespace mmopt::gpu
