// A model of two GPUs: their memory, which is host memory, and their streams.
//
// Work runs as soon as it is queued, unless the stream is stalled. Then it runs as late as CUDA
// allows, when something waits for it, which is the order in which a missing wait shows.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <vector>

using Work = std::function<void()>;

struct CUgraph_st {
  std::vector<Work> nodes;
  unsigned long long id;
  bool invalidated = false;
};

struct CUgraphExec_st {
  std::vector<Work> nodes;
};

struct CUstream_st {
  int device;
  std::deque<Work> pending;
  uint64_t finished = 0;
  cudaGraph_t capture = nullptr;

  bool is_idle() const { return !capture && pending.empty(); }
  uint64_t queued() const { return finished + pending.size(); }

  void submit(Work work) {
    if (is_idle()) return work();
    if (capture) return capture->nodes.push_back(std::move(work));
    pending.push_back(std::move(work));
  }

  void finish(uint64_t count) {
    while (finished < count) {
      const Work work = std::move(pending.front());
      pending.pop_front();
      ++finished;
      work();
    }
  }
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  uint64_t position = 0;
  cudaGraph_t capture = nullptr;
  double milliseconds = 0;

  bool is_done() const { return !stream || stream->finished >= position; }
};

namespace standin {

constexpr int kDevices = 2;
constexpr int kPinned = -1, kPageable = -2;  // where memory is, if not on a device

struct Allocation {
  size_t size;
  int place;
};

// Python reads this; see library.py.
struct Counts {
  int64_t kernels, copies, waits;
};

struct Machine {
  std::recursive_mutex mutex;
  std::map<const char*, Allocation> allocations;
  std::set<cudaStream_t> streams;
  cudaStream_t default_streams[kDevices];
  bool has_context[kDevices] = {};
  cudaGraph_t capture = nullptr;
  Counts counts = {};

  Machine() {
    for (int device = 0; device < kDevices; ++device) default_streams[device] = new_stream(device);
  }

  cudaStream_t new_stream(int device) { return *streams.insert(new CUstream_st{device}).first; }

  int place_of(const void* address) const {
    const char* byte = static_cast<const char*>(address);
    auto next = allocations.upper_bound(byte);
    if (next == allocations.begin()) return kPageable;
    const auto& [start, allocation] = *--next;
    return byte < start + allocation.size ? allocation.place : kPageable;
  }

  void finish(int device) {
    for (cudaStream_t stream : streams) {
      if (stream->device == device) stream->finish(stream->queued());
    }
  }
};

// The machine, locked for as long as this lives.
class Access {
 public:
  Machine* operator->() const { return &machine(); }

 private:
  // It is never destroyed, as torch makes calls while the process exits.
  static Machine& machine() {
    static Machine* const instance = new Machine;
    return *instance;
  }
  std::lock_guard<std::recursive_mutex> lock_{machine().mutex};
};

struct Thread {
  int device = 0;
  cudaError_t error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  cudaStream_t launched_on = nullptr;
};
inline thread_local Thread thread;

template <class Out, class Value>
cudaError_t answer(Out* out, Value value) {
  *out = value;
  return cudaSuccess;
}

inline cudaError_t fail(cudaError_t error) { return thread.error = error; }

// Null, and CUDA's two other reserved handles, stand for the current device's default stream.
inline cudaStream_t resolve(cudaStream_t stream) {
  const bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? Access()->default_streams[thread.device] : stream;
}

// For the calls that CUDA forbids during a capture: they spoil it.
inline bool spoils_capture() {
  const Access machine;
  if (!machine->capture || thread.capture_mode == cudaStreamCaptureModeRelaxed) return false;
  return machine->capture->invalidated = true;
}

// A kernel does nothing. Whoever launched it queues its effect with `standin_submit`.
inline cudaError_t launch(cudaStream_t handle) {
  const Access machine;
  const cudaStream_t stream = resolve(handle);
  if (stream->device != thread.device) return fail(cudaErrorInvalidResourceHandle);
  machine->has_context[thread.device] = true;
  ++machine->counts.kernels;
  thread.launched_on = stream;
  stream->submit([] {});
  return cudaSuccess;
}

}  // namespace standin
