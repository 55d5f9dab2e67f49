// Loading and launching kernels, as nvcc's stubs, torch's run-time compiler and Triton do it.
#include <cuda.h>
#include <dlfcn.h>

#include "gpu.h"

using namespace standin;

namespace {

void* any_handle[1];
thread_local cudaStream_t configured_stream;

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) { return any_handle; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}
cudaError_t __cudaGetKernel(void** kernel, const void*) { return answer(kernel, any_handle); }

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return answer(&configured_stream, stream);
}

cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return answer(stream, configured_stream);
}

cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->ptxVersion = out->binaryVersion = 90;
  out->numRegs = 32;
  return answer(&out->maxThreadsPerBlock, 1024);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 2);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return CUresult(answer(module, reinterpret_cast<CUmodule>(any_handle)));
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return CUresult(answer(function, reinterpret_cast<CUfunction>(any_handle)));
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute wanted, CUfunction) {
  return CUresult(answer(value, wanted == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0));
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return CUresult(launch(stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return CUresult(launch(config->hStream));
}

cudaError_t standin_launch(cudaStream_t stream) { return launch(stream); }
cudaStream_t standin_launched_on() { return thread.launched_on; }
bool standin_is_idle(cudaStream_t stream) { return resolve(stream)->is_idle(); }
Counts* standin_counts() { return &Access()->counts; }

void standin_submit(cudaStream_t stream, void (*run)(int64_t), int64_t number) {
  const Access machine;
  resolve(stream)->submit([=] { run(number); });
}

}  // extern "C"
