// One OpenMP region per pass, on the runtime that torch has already loaded.
#pragma once

#include "cpu/lanes.h"

namespace mmopt::MMOPT_TARGET {

// The moments of an unused embedding row decay into subnormals, which cost some CPUs a hundred
// cycles each. The mode is per thread, and goes back to the caller's afterwards.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x40;
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Calls body(begin, end) over [0, count). No result depends on which thread takes which range.
// With `in_order`, thread i takes the i-th share, as it does in torch's operators.
template <class Body>
void parallel_ranges(int64_t count, int64_t elements, int threads, const Body& body,
                     bool in_order = false) {
  constexpr int64_t kWorthAThread = 16384;  // elements: about what waking one costs
  if (threads < 2 || elements < 2 * kWorthAThread) {
    [[maybe_unused]] const FlushSubnormals mode;
    return body(0, count);
  }
  // Ranges long enough for the prefetcher, and enough of them to even out slow cores.
  constexpr int64_t kLongestRange = 1 << 20;
  const int64_t ranges = lesser(count, 4 * threads + elements / kLongestRange);
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const FlushSubnormals mode;
    if (in_order) {
#pragma omp for schedule(static) nowait
      for (int i = 0; i < threads; ++i) body(count * i / threads, count * (i + 1) / threads);
    } else {
#pragma omp for schedule(dynamic) nowait
      for (int64_t i = 0; i < ranges; ++i) body(count * i / ranges, count * (i + 1) / ranges);
    }
  }
}

}  // namespace mmopt::MMOPT_TARGET
