// Stands in for csrc/cuda/launch.cuh, and runs a grid block by block on the calling thread.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <vector>

#include "core/kernels.h"
#include "cuda/lanes.cuh"

// Saves the callee-saved registers on this stack, and goes on from those on another. swapcontext
// would make a system call each time, and have the sanitizer clear the whole stack's shadow.
extern "C" void shim_switch(void** from, void* to);
asm(R"(
.pushsection .text
.weak shim_switch
shim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection
)");

namespace shim {

struct Fiber {
  std::vector<void*> stack = std::vector<void*>(1 << 15);
  void* resume_at;
  Waits waits;
};

inline thread_local std::vector<Fiber> fibers(256);
inline thread_local void* scheduler;
inline thread_local std::function<void()> thread_body;

inline void wait(Waits what) {
  fibers[threadIdx.x].waits = what;
  shim_switch(&fibers[threadIdx.x].resume_at, scheduler);
}

// No frame of the sanitizer's here: this one is abandoned, not unwound.
__attribute__((no_sanitize_address)) inline void start() {
  thread_body();
  wait(Waits::kDone);
}

inline bool all_wait(int first, int end, Waits what) {
  return std::all_of(&fibers[first], &fibers[first] + (end - first),
                     [&](const Fiber& fiber) { return fiber.waits == what; });
}

// A warp runs as far as it can before the next begins: the schedule least like lockstep.
inline void run_block(int threads, bool last_warp_first) {
  for (int i = 0; i < threads; ++i) {
    void** top = fibers[i].stack.data() + fibers[i].stack.size();
    top[-2] = reinterpret_cast<void*>(start);
    fibers[i].resume_at = top - 8;
  }
  const int warps = (threads + 31) / 32;
  do {
    for (int turn = 0; turn < warps; ++turn) {
      const int first = 32 * (last_warp_first ? warps - 1 - turn : turn);
      const int end = std::min(first + 32, threads);
      do {
        for (threadIdx.x = first; int(threadIdx.x) < end; ++threadIdx.x) {
          shim_switch(&scheduler, fibers[threadIdx.x].resume_at);
        }
      } while (all_wait(first, end, Waits::kForWarp));
    }
  } while (all_wait(0, threads, Waits::kForBlock));
  if (!all_wait(0, threads, Waits::kDone))
    throw std::runtime_error("threads diverged at a barrier");
}

}  // namespace shim

namespace mmopt::gpu {

// Blocks run last to first, so that a result which depends on their order differs from the CPU's.
template <class... Parameters, class... Arguments>
void launch_on(int64_t /*device*/, void (*kernel)(Parameters...), int64_t blocks, Queue /*stream*/,
               const Arguments&... arguments) {
  shim::thread_body = [&] { kernel(arguments...); };
  for (int64_t block = blocks - 1; block >= 0; --block) {
    blockIdx.x = unsigned(block);
    shim::run_block(kThreads, block % 2);
  }
}

}  // namespace mmopt::gpu
