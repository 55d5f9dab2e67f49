// The kernels on the CPU, for the instruction set that MMOPT_TARGET names.
#include "cpu/functions.h"
#include "cpu/parallel.h"
#include "cpu/reduce.h"

#include "core/decide.h"
#include "core/sumsq.h"
#include "core/tile.h"
#include "rules.h"

namespace mmopt::MMOPT_TARGET {
namespace {

// Few x86 CPUs lack AVX2, so there an untuned rule has only the kernel that can do anything.
template <bool kTuned, class Body>
void with_built_variant(int64_t variant, const Body& body) {
#if defined(MMOPT_X86) && !defined(__AVX2__)
  constexpr bool kIsRare = !kTuned;
#else
  constexpr bool kIsRare = false;
#endif
  if constexpr (kIsRare) {
    with_variant_among<>(variant, body);
  } else {
    with_variant<kTuned>(variant, body);
  }
}

void sumsq(const Launch& launch, Queue threads) {
  with_variant_among<Variant::kFloat32, Variant::kBfloat16>(launch.variant, [&](auto variant) {
    parallel_ranges(launch.tile_count, launch.elements, threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) sumsq_chunk<decltype(variant)::value>(launch, i);
    });
  });
}

void add_partials(const Launch& launch, Queue /*threads*/) {
  const int64_t* offsets = global<const int64_t>(launch.offsets);
  for (int64_t i = 0; i < launch.sum_count; ++i) {
    double total = 0;
    for (int64_t j = offsets[i]; j < offsets[i + 1]; ++j)
      total += global<double>(launch.partials)[j];
    global<double>(launch.sums)[i] = total;
  }
}

void decide_all(const Launch& launch, int phases, Queue threads) {
  if (phases & Phase::kSquares) add_partials(launch, threads);
  if (phases & Phase::kTotals) {
    double totals[policy::kTotals] = {};
    for (int64_t i = 0; i < launch.model_count; ++i) add_policy_terms(launch, i, totals);
    std::memcpy(global<double>(launch.totals), totals, sizeof(totals));
  }
  for (int64_t i = 0; phases & Phase::kDecide && i < launch.model_count; ++i) decide(launch, i);
}

template <class Rule>
void prepare(const Launch& launch, bool commit, Queue threads) {
  constexpr int64_t kElementsPerTensor = 16;  // threads pay from about two thousand tensors
  const int64_t count = launch.member_count;
  parallel_ranges(count, count * kElementsPerTensor, threads, [&](int64_t begin, int64_t end) {
    Coefficients<Rule> coefs;
    for (int64_t i = begin; i < end; ++i) {
      prepare_member<Rule>(launch, launch.first_member + i, commit, coefs);
    }
  });
}

// The launch is copied so that no store of a kernel can be thought to change it.
template <class Rule, int kVariant, bool kPeers = true, class Pass>
void each_tile(const Launch& launch, Queue threads, const Pass& pass) {
  const auto body = [&](int64_t begin, int64_t end) {
    const Launch own = launch;
    Pool pool;
    for (int64_t i = begin; i < end; ++i) pass(Tile<Rule, kVariant, kPeers>(own, i, pool));
  };
  // Each of Muon's matrices then stays in the cache of the core that takes its products.
  const bool in_order = launch.roles & (Role::kToBuffer | Role::kFromBuffer);
  parallel_ranges(launch.tile_count, launch.elements, threads, body, in_order);
}

#define MMOPT_PASS(call) [&](auto&& tile) __attribute__((always_inline)) { tile.call; }

void pool(const Launch& launch, bool weights, Queue threads) {
  with_built_variant<false>(launch.variant, [&](auto variant) {
    each_tile<rules::identity, variant.value>(launch, threads, MMOPT_PASS(pool_out(weights)));
  });
}

template <class Rule>
void measure(const Launch& launch, Queue threads) {
  if constexpr (Rule::kSums > 0) {
    with_built_variant<false>(launch.variant, [&](auto variant) {
      each_tile<Rule, variant.value>(launch, threads, MMOPT_PASS(measure()));
    });
  }
}

template <class Rule>
void update(const Launch& launch, Queue threads) {
  if constexpr (!kOnlyMeasured<Rule>) {
    with_built_variant<Rule::kTuned>(launch.variant, [&](auto variant) {
      // Only these are bound by arithmetic, and so gain by leaving the pool out.
      if constexpr (Known<variant.value>::kRough) {
        if (is_alone(launch)) {
          return each_tile<Rule, variant.value, false>(launch, threads, MMOPT_PASS(update()));
        }
      }
      each_tile<Rule, variant.value>(launch, threads, MMOPT_PASS(update()));
    });
  }
}

}  // namespace

// Plain data: no code of this instruction set may run before the CPU is known to have it.
#define MMOPT_KERNELS(name) \
  {rules::name::kDigest, prepare<rules::name>, measure<rules::name>, update<rules::name>},
extern const RuleKernels kRules[] = {MMOPT_FOR_EACH_RULE(MMOPT_KERNELS){}};
extern const CommonKernels kCommon = {sumsq, decide_all, add_partials, pool};

}  // namespace mmopt::MMOPT_TARGET
