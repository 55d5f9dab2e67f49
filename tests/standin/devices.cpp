// What the devices are, which one is current, and errors. They describe themselves as H100s.
#include <cuda.h>

#include <cstring>
#include <utility>

#include "gpu.h"

using namespace standin;

namespace {

cudaDeviceProp properties() {
  cudaDeviceProp p = {};
  std::strcpy(p.name, "Stand-in");
  p.major = 9;
  p.totalGlobalMem = size_t{80} << 30;
  p.l2CacheSize = 50 << 20;
  p.multiProcessorCount = 132;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = UINT16_MAX;
  p.regsPerBlock = p.regsPerMultiprocessor = 64 << 10;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = 227 << 10;
  p.sharedMemPerMultiprocessor = 228 << 10;
  p.unifiedAddressing = p.canMapHostMemory = 1;
  return p;
}

// The runtime and the driver number attributes alike. Those left out are features that it lacks.
int attribute(int number) {
  static const cudaDeviceProp p = properties();
  static const std::map<int, int> values = {
      {cudaDevAttrComputeCapabilityMajor, p.major},
      {cudaDevAttrMultiProcessorCount, p.multiProcessorCount},
      {cudaDevAttrWarpSize, p.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, p.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, p.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, p.maxGridSize[1]},
      {cudaDevAttrMaxRegistersPerBlock, p.regsPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlock, p.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor},
  };
  return values.count(number) ? values.at(number) : 0;
}

}  // namespace

extern "C" {

cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return answer(device, thread.device); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int) { return answer(out, properties()); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr number, int) {
  return answer(value, attribute(number));
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return answer(available, *total = properties().totalGlobalMem);
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return fail(cudaErrorInvalidDevice);
  Access()->has_context[device] = true;
  return answer(&thread.device, device);
}

cudaError_t cudaPeekAtLastError() { return thread.error; }
cudaError_t cudaGetLastError() { return std::exchange(thread.error, cudaSuccess); }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDeviceGet(CUdevice* device, int index) { return CUresult(answer(device, index)); }
CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute number, CUdevice) {
  return CUresult(answer(value, attribute(number)));
}

// A context's handle is the address of its flag.
CUresult cuCtxGetCurrent(CUcontext* context) {
  bool* exists = &Access()->has_context[thread.device];
  return CUresult(answer(context, *exists ? reinterpret_cast<CUcontext>(exists) : nullptr));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  bool* exists = &(Access()->has_context[device] = true);
  return CUresult(answer(context, reinterpret_cast<CUcontext>(exists)));
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return CUresult(cudaSetDevice(reinterpret_cast<bool*>(context) - Access()->has_context));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return CUresult(answer(active, Access()->has_context[device]));
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  return CUresult(answer(text, cudaGetErrorString(cudaError_t(error))));
}

}  // extern "C"
