// Sums and extremes over a warp or a block, in a fixed order.
#pragma once

#include "cuda/lanes.cuh"

namespace mmopt::gpu {

constexpr int kBlockPacks = 1;  // a warp holds one block of 8-bit codes
static_assert(kWarp * kLanes == kBlock);

MMOPT_INLINE bool is_first_worker() { return threadIdx.x == 0; }

template <class T, class Join>
MMOPT_INLINE T across_warp(T value, const Join& join) {
  MMOPT_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = join(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  }
  return value;
}

template <class Join>
MMOPT_INLINE uint32_t across_block_of_codes(const Words& x, const Join& join) {
  uint32_t value = x.lane[0];
  MMOPT_UNROLL
  for (int i = 1; i < kLanes; ++i) value = join(value, x.lane[i]);
  return across_warp(value, join);
}

MMOPT_INLINE uint32_t largest_in_block(const Words& x) {
  return across_block_of_codes(x, [](uint32_t a, uint32_t b) { return max(a, b); });
}

MMOPT_INLINE uint32_t smallest_in_block(const Words& x) {
  return across_block_of_codes(x, [](uint32_t a, uint32_t b) { return min(a, b); });
}

MMOPT_INLINE uint32_t sum_in_block(const Words& x) {
  return across_block_of_codes(x, [](uint32_t a, uint32_t b) { return a + b; });
}

MMOPT_INLINE double warp_sum(double value) {
  return across_warp(value, [](double a, double b) { return a + b; });
}

// Every thread of the block must call this, and each gets the sum.
MMOPT_INLINE double block_sum(double value) {
  __shared__ double warp_sums[kThreads / kWarp];
  value = warp_sum(value);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = warp_sums[0];
  for (int warp = 1; warp < kThreads / kWarp; ++warp) value += warp_sums[warp];
  __syncthreads();  // the next call reuses warp_sums
  return value;
}

// A lane adds at most 16 values, so float is enough until the block's sum.
class Sum {
 public:
  MMOPT_INLINE Sum() : lanes_(splat(0)) {}
  MMOPT_INLINE void add(const Floats& x) { lanes_ = lanes_ + x; }

  MMOPT_INLINE double total() const {
    const float* x = lanes_.lane;
    return block_sum(((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7])));
  }

 private:
  Floats lanes_;
};

}  // namespace mmopt::gpu
