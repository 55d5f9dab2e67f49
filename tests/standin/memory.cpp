// Allocations and copies.
#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "gpu.h"

using namespace standin;

namespace {

// So much of a new allocation is filled with NaN. The rest is left untouched, and so costs nothing.
constexpr size_t kPoisoned = 2 << 20;

// CUDA promises not to wait for a copy out of pageable memory only up to this size.
constexpr size_t kStaged = 64 << 10;

cudaError_t allocate(void** out, size_t size, int place) {
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  if (size == 0) return answer(out, nullptr);
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  std::memset(start, 0xff, std::min(size, kPoisoned));
  const Access machine;
  machine->has_context[thread.device] = true;
  machine->allocations[static_cast<char*>(start)] = {size, place};
  return answer(out, start);
}

cudaError_t release(void* start) {
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  if (const auto entry = Access()->allocations.extract(static_cast<char*>(start))) {
    munmap(start, entry.mapped().size);
  }
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** out, size_t size) { return allocate(out, size, thread.device); }
cudaError_t cudaHostAlloc(void** out, size_t n, unsigned) { return allocate(out, n, kPinned); }
cudaError_t cudaHostRegister(void* start, size_t size, unsigned) {
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  Access()->allocations[static_cast<char*>(start)] = {size, kPinned};
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void* start) {
  Access()->allocations.erase(static_cast<char*>(start));
  return cudaSuccess;
}
cudaError_t cudaFree(void* start) { return release(start); }
cudaError_t cudaFreeHost(void* start) { return release(start); }

// As in CUDA, pageable memory is read or written before the call returns, and other memory later.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t handle) {
  const Access machine;
  const cudaStream_t stream = resolve(handle);
  ++machine->counts.copies;
  if (!stream->is_idle() && !stream->capture && machine->place_of(from) == kPageable) {
    const char* bytes = static_cast<const char*>(from);
    stream->submit([=, staged = std::vector<char>(bytes, bytes + size)] {
      std::memcpy(to, staged.data(), size);
    });
  } else {
    stream->submit([=] { std::memmove(to, from, size); });
  }
  const bool waits = machine->place_of(to) == kPageable ||
                     (machine->place_of(from) == kPageable && size > kStaged);
  return waits ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t size, cudaStream_t stream) {
  const Access machine;
  ++machine->counts.copies;
  resolve(stream)->submit([=] { std::memset(start, value, size); });
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  const int place = Access()->place_of(address);
  const cudaMemoryType on_host = place == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  void* same = const_cast<void*>(address);
  return answer(out, cudaPointerAttributes{place < 0 ? on_host : cudaMemoryTypeDevice,
                                           std::max(place, 0), same, same});
}

// Triton asks this of each tensor that it hands to a kernel.
CUresult cuPointerGetAttribute(void* out, CUpointer_attribute wanted, CUdeviceptr address) {
  if (wanted != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  const int place = Access()->place_of(reinterpret_cast<void*>(address));
  if (place != kPinned && place != thread.device) return CUDA_ERROR_INVALID_VALUE;
  return CUresult(answer(static_cast<CUdeviceptr*>(out), address));
}

int standin_place_of(const void* address) { return Access()->place_of(address); }

}  // extern "C"
