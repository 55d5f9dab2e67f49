// The kernels that depend on no rule.
#include <cuda/launch.cuh>

#include "cuda/pool.cuh"
#include "cuda/reduce.cuh"

#include "core/decide.h"
#include "core/sumsq.h"
#include "core/tile.h"
#include "rules.h"

namespace mmopt::gpu {

__global__ void empty_kernel() {}

template <int kVariant>
__global__ void __launch_bounds__(kThreads) sumsq_kernel(const Launch launch) {
  sumsq_chunk<kVariant>(launch, blockIdx.x);
}

// This worker's part of sum `i`, when `workers` take its partials in turn.
MMOPT_INLINE double part_of_sum(const Launch& launch, int64_t i, int worker, int workers) {
  const int64_t* offsets = global<const int64_t>(launch.offsets) + i;
  const int64_t end = offsets[1];
  double total = 0;
#pragma unroll 8
  for (int64_t j = offsets[0] + worker; j < end; j += workers) {
    total += global<const double>(launch.partials)[j];
  }
  return total;
}

__global__ void __launch_bounds__(kThreads) add_partials_kernel(const Launch launch) {
  const double total = block_sum(part_of_sum(launch, blockIdx.x, threadIdx.x, kThreads));
  if (is_first_worker()) global<double>(launch.sums)[blockIdx.x] = total;
}

// One block, since each phase needs all of the one before. A model's squares are added by the
// block, by a warp or by a thread, as there are few models or many.
__global__ void __launch_bounds__(kThreads) decide_kernel(const Launch launch, int phases) {
  const int64_t models = launch.model_count;
  if (phases & Phase::kSquares) {
    const int workers = models <= 4 ? kThreads : models <= kWarp ? kWarp : 1;
    for (int64_t i = threadIdx.x / workers; i < models; i += kThreads / workers) {
      double total = part_of_sum(launch, i, threadIdx.x % workers, workers);
      if (workers > 1) total = workers == kWarp ? warp_sum(total) : block_sum(total);
      if (threadIdx.x % workers == 0) global<double>(launch.sums)[i] = total;
    }
    __syncthreads();
  }
  if (phases & Phase::kTotals) {
    double totals[policy::kTotals] = {};
    for (int64_t i = threadIdx.x; i < models; i += kThreads) add_policy_terms(launch, i, totals);
    MMOPT_UNROLL
    for (int i = 0; i < policy::kTotals; ++i) {
      const double total = models == 1 ? totals[i] : block_sum(totals[i]);
      if (is_first_worker()) global<double>(launch.totals)[i] = total;
    }
    __syncthreads();
  }
  if (phases & Phase::kDecide) {
    for (int64_t i = threadIdx.x; i < models; i += kThreads) decide(launch, i);
  }
}

__global__ void __launch_bounds__(kThreads) pool_kernel(const Launch launch, bool weights) {
  Pool pool;
  Tile<rules::identity, Variant::kAny, true>(launch, blockIdx.x, pool).pool_out(weights);
}

namespace {

void sumsq(const Launch& launch, Queue stream) {
  with_variant_among<Variant::kFloat32, Variant::kBfloat16>(launch.variant, [&](auto variant) {
    launch_on(launch.device, sumsq_kernel<decltype(variant)::value>, launch.tile_count, stream,
              launch);
  });
}

void decide_all(const Launch& launch, int phases, Queue stream) {
  launch_on(launch.device, decide_kernel, 1, stream, launch, phases);
}

void add_partials(const Launch& launch, Queue stream) {
  launch_on(launch.device, add_partials_kernel, launch.sum_count, stream, launch);
}

void pool(const Launch& launch, bool weights, Queue stream) {
  launch_on(launch.device, pool_kernel, launch.tile_count, stream, launch, weights);
}

}  // namespace

// Throws if this build has no code for the device, or the driver is too old for it.
void probe(int64_t device, Queue stream) { launch_on(device, empty_kernel, 1, stream); }

extern const CommonKernels kCommon = {sumsq, decide_all, add_partials, pool};

}  // namespace mmopt::gpu
