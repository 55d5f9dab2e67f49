// What a kernel module offers for each rule. The tables are defined in mmopt/plan/layout.py, and
// Python owns all of their memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "layout.h"

namespace mmopt {

// Where a kernel runs: a thread count on the CPU, a stream on a GPU.
using Queue = int64_t;

// The kernels that depend on no rule.
struct CommonKernels {
  void (*sumsq)(const Launch&, Queue);
  void (*decide)(const Launch&, int phases, Queue);
  void (*add_partials)(const Launch&, Queue);
  void (*pool)(const Launch&, bool weights, Queue);
};

struct RuleKernels {
  const char* digest;
  void (*prepare)(const Launch&, bool commit, Queue);
  void (*measure)(const Launch&, Queue);
  void (*update)(const Launch&, Queue);
};

// If so, no pooling need be compiled in.
static inline bool is_alone(const Launch& launch) {
  return launch.bucket_size == 1 && !launch.pool;
}

// Such a rule takes sums and stores nothing, so it needs no kernel to update.
template <class Rule>
constexpr bool kOnlyMeasured = Rule::kSums && !Rule::kSlots && !Rule::kWritesParam;

// Calls `body` with `variant` as a constant, or with kAny if it is not among `kVariants`.
template <int... kVariants, class Body>
void with_variant_among(int64_t variant, const Body& body) {
  if (((variant == kVariants && (body(std::integral_constant<int, kVariants>{}), true)) || ...))
    return;
  body(std::integral_constant<int, Variant::kAny>{});
}

// A tuned rule has a kernel for every variant. The others would take too long to build.
template <bool kTuned, class Body>
void with_variant(int64_t variant, const Body& body) {
  if constexpr (kTuned) {
    with_variant_among<Variant::kFloat32, Variant::kBfloat16, Variant::kBfloat16Master,
                       Variant::kFloat32Int8, Variant::kBfloat16Int8>(variant, body);
  } else {
    with_variant_among<Variant::kFloat32>(variant, body);
  }
}

}  // namespace mmopt
