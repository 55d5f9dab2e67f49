// Each rule's kernels: a thread per tensor to prepare, and a block per tile. The build generates
// several sources that include this, each for some of the rules, so that they compile in parallel.
#pragma once

#include <cuda/launch.cuh>

#include "cuda/pool.cuh"
#include "cuda/reduce.cuh"

#include "core/tile.h"
#include "rules.h"

namespace mmopt::gpu {

// Four blocks on a multiprocessor leave each thread 64 registers, which the tuned kernels fit. Two
// leave it 128, which is enough for up to three slots that may have codes.
template <class Rule, int kVariant>
constexpr int kResidentBlocks = Rule::kTuned && kVariant != Variant::kAny ? 4 : 2;

template <class Rule>
__global__ void __launch_bounds__(kThreads) prepare_kernel(const Launch launch, bool commit) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  Coefficients<Rule> coefs;
  if (index < launch.member_count) {
    prepare_member<Rule>(launch, launch.first_member + index, commit, coefs);
  }
}

template <class Rule, int kVariant, bool kPeers>
__global__ void __launch_bounds__(kThreads, 2) measure_kernel(const Launch launch) {
  Pool pool;
  Tile<Rule, kVariant, kPeers>(launch, blockIdx.x, pool).measure();
}

template <class Rule, int kVariant, bool kPeers>
__global__ void __launch_bounds__(kThreads, (kResidentBlocks<Rule, kVariant>))
    update_kernel(const Launch launch) {
  Pool pool;
  Tile<Rule, kVariant, kPeers>(launch, blockIdx.x, pool).update();
}

// Calls `body` with the variant and whether there may be peers, as constants. Each kernel adds to
// the build, so what is less common shares the one that can do anything.
template <class Rule, class Body>
void with_kernel_traits(const Launch& launch, const Body& body) {
  const auto alone = [&](auto variant) {
    body(variant,
         std::bool_constant < !Rule::kTuned && decltype(variant)::value == Variant::kAny > {});
  };
  const auto among_peers = [&](auto variant) { body(variant, std::true_type{}); };
  if constexpr (Rule::kTuned) {
    if (is_alone(launch)) return with_variant<true>(launch.variant, alone);
    with_variant_among<Variant::kFloat32, Variant::kBfloat16>(launch.variant, among_peers);
  } else {
    if (!is_alone(launch)) return with_variant_among<>(launch.variant, among_peers);
    if constexpr (Rule::kBuffered) {
      with_variant<false>(launch.variant, alone);
    } else {
      with_variant_among<Variant::kFloat32, Variant::kBfloat16>(launch.variant, alone);
    }
  }
}

template <class Rule>
void prepare(const Launch& launch, bool commit, Queue stream) {
  launch_on(launch.device, prepare_kernel<Rule>, (launch.member_count + kThreads - 1) / kThreads,
            stream, launch, commit);
}

template <class Rule>
void measure(const Launch& launch, Queue stream) {
  if constexpr (Rule::kSums > 0) {
    with_kernel_traits<Rule>(launch, [&](auto variant, auto peers) {
      launch_on(launch.device,
                measure_kernel<Rule, decltype(variant)::value, decltype(peers)::value>,
                launch.tile_count, stream, launch);
    });
  }
}

template <class Rule>
void update(const Launch& launch, Queue stream) {
  if constexpr (!kOnlyMeasured<Rule>) {
    with_kernel_traits<Rule>(launch, [&](auto variant, auto peers) {
      launch_on(launch.device,
                update_kernel<Rule, decltype(variant)::value, decltype(peers)::value>,
                launch.tile_count, stream, launch);
    });
  }
}

#define MMOPT_DEFINE_KERNELS(name)                                            \
  RuleKernels name##_kernels() {                                              \
    return {rules::name::kDigest, prepare<rules::name>, measure<rules::name>, \
            update<rules::name>};                                             \
  }

}  // namespace mmopt::gpu
