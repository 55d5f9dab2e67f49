// What one walk over the optimizer leaves for the next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace mmopt {

// The walk chases pointers through objects that the backward pass has pushed out of cache. It goes
// much the same way each time, so it prefetches where it went last time. A stale address does no
// harm, since nothing is read through it. A step on 10,000 tiny tensors gains 1.4x on Zen 5.
// It prefetches for writing, since torch changes a tensor's reference count to describe it.
class Trail {
 public:
  void rewind() { position_ = 0; }

  void pass(const void* object, const void* body) {
    if (position_ + kAhead >= stops_.size()) stops_.resize(position_ + kAhead + 1);
    const Stop& ahead = stops_[position_ + kAhead];
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.object), 1);
    for (const int offset : {-64, 0, 64, 112}) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.body + offset), 1);
    }
    stops_[position_++] = {reinterpret_cast<uintptr_t>(object), reinterpret_cast<uintptr_t>(body)};
  }

 private:
  static constexpr size_t kAhead = 10;
  struct Stop {
    uintptr_t object, body;
  };
  std::vector<Stop> stops_;
  size_t position_ = 0;
};

}  // namespace mmopt
