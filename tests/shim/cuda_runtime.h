// As much of CUDA as the kernels use, on the host. Each thread of a block is a fiber that runs
// until it has to wait, so a missing barrier gives a wrong answer every time, not now and then.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#define __builtin_assume(...)
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(8) uint2 {
  uint32_t x, y;
};

using std::max, std::min;

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx;

namespace shim {
enum class Waits { kNo, kForWarp, kForBlock, kDone };
inline void wait(Waits what);
}  // namespace shim

inline void __syncthreads() { shim::wait(shim::Waits::kForBlock); }

template <class T>
T __shfl_xor_sync(unsigned /*mask*/, T value, unsigned distance) {
  static thread_local T offered[1024];
  offered[threadIdx.x] = value;
  shim::wait(shim::Waits::kForWarp);
  value = offered[threadIdx.x ^ distance];
  shim::wait(shim::Waits::kForWarp);
  return value;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class T>
void __stwb(T* to, T value) {
  *to = value;
}

template <class T>
T __ldca(const T* from) {
  return *from;
}

inline uint4 __ldg(const uint4* from) { return *from; }
inline int __clz(int x) { return __builtin_clz(x); }
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }
inline uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }
