// The one place that launches a kernel. The tests swap this header for one that runs on the host.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/kernels.h"
#include "cuda/lanes.cuh"

namespace mmopt::gpu {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the error is not blamed on the next launch
  throw std::runtime_error(std::string(cudaGetErrorName(status)) + ": " +
                           cudaGetErrorString(status));
}

// The caller has made `device` torch's current one. This module has its own copy of the runtime,
// which follows the thread's context. Setting the device anyway would replace a context that is not
// the primary one.
template <class... Parameters, class... Arguments>
void launch_on(int64_t device, void (*kernel)(Parameters...), int64_t blocks, Queue stream,
               const Arguments&... arguments) {
  if (blocks == 0) return;
  int current;
  check(cudaGetDevice(&current));
  if (current != device) check(cudaSetDevice(int(device)));
  kernel<<<unsigned(blocks), kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(arguments...);
  check(cudaGetLastError());
}

}  // namespace mmopt::gpu
