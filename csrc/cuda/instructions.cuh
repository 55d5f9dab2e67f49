// Instructions that CUDA C++ has no name for. The tests swap this header for one in plain C++.
#pragma once

#include <cstdint>

namespace mmopt::gpu {

__device__ __forceinline__ float rough_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rough_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float rough_reciprocal_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The assembler moves no load past this. It waits for no thread, and for no data.
__device__ __forceinline__ void send_loads() { __syncwarp(__activemask()); }

}  // namespace mmopt::gpu
