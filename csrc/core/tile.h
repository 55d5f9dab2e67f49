// The unit of work: one range of elements across all members of a bucket. Each gradient, weight
// and slot comes from memory once. Between sharing, the rule and sync they wait in a GPU's shared
// memory, or in a CPU's cache.
//
// A GPU block takes the members side by side, in groups of threads; a CPU thread takes them in
// turn. Without `kPeers` buckets have one member, and none of the pooling is compiled.
#pragma once

#include "core/member.h"

namespace mmopt::MMOPT_TARGET {

template <class Rule, int kVariant, bool kPeers>
class Tile {
  using Tensor = Member<Rule, kVariant>;
  static constexpr bool kRough = Known<kVariant>::kRough;

 public:
  MMOPT_INLINE Tile(const Launch& launch, int64_t tile, Pool& pool)
      : launch_(launch),
        pool_(pool),
        place_(global<const TileRow>(launch.tiles)[tile]),
        tasks_(global<const Task<Rule>>(launch.tasks) + place_.member),
        span_(kPeers ? int(launch.span) : kTile),
        members_(kPeers ? int(launch.bucket_size) : 1),
        first_(int64_t(place_.index) * span_),
        walk_(first_, int(lesser(tasks_->row().numel - first_, span_)), span_,
              kVariant != Variant::kFloat32) {}

  // Takes the rule's sums, and stores nothing else: `update` repeats the arithmetic, which moves
  // no more bytes than keeping the intermediate would.
  MMOPT_INLINE void measure() {
    share();
    const int64_t tiles = (tasks_->row().numel + span_ - 1) / span_;
    for_each_member([&](const Tensor& member, int index, int turn) {
      ArrayOf<Sum, Rule::kSums> sums;
      if (member.has(TensorFlags::kSteps)) {
        ArrayOf<Floats, Rule::kCoefs> coefs;
        member.spread_coefs(coefs);
        for (int pack = 0; pack < walk_.packs(); ++pack) {
          const Cursor at = walk_.at(pack);
          const auto ranges = member.template ranges<Rule::kMeasureReads>(at);
          auto x = operands<Rule::kMeasureReads>(member, at, ranges, pack, turn);
          ArrayOf<Floats, Rule::kSums> terms;
          Rule::template measure<false>(coefs, x.param, x.grad, x.slots, terms);
          MMOPT_UNROLL
          for (int s = 0; s < Rule::kSums; ++s) sums[s].add(at.zero_beyond(terms[s]));
        }
      }
      double* out = global<double>(launch_.partials) + member_row(index).first_partial;
      MMOPT_UNROLL
      for (int s = 0; s < Rule::kSums; ++s) {
        const double total = sums[s].total();
        if (is_first_worker()) out[s * tiles + place_.index] = total;
      }
    });
  }

  MMOPT_INLINE void update() {
    share();
    if (kPeers && launch_.roles & Role::kSyncs && float(decided().sync)) due_ |= kSyncs;
    // A CPU gathers each weight while it is in L1. A GPU has no registers for the sums until later.
    const bool gathers_early = !kOnGpu && gathers();
    if (gathers_early) pool_.start_weights(walk_);
    for_each_member([&](const Tensor& member, int /*index*/, int turn) {
      if (member.has(TensorFlags::kSteps)) step(member, turn);
      if (gathers_early) gather_weight(member, turn);
    });
    if (is_due(kSyncs)) sync();
    if (!(launch_.roles & Role::kAverages)) return;
    for_each_member([&](const Tensor& member, int /*index*/, int /*turn*/) {
      if (member.has(TensorFlags::kAverages)) average(member);
    });
  }

  // Writes this rank's part of the pool, for an all-reduce to complete.
  MMOPT_INLINE void pool_out(bool weights) {
    if (weights) {
      gather_weights();
      pool_.combine_weights(walk_);
    } else {
      gather_gradients();
    }
    if (walk_.first_member() != 0) return;
    for (int pack = 0; pack < walk_.packs(); ++pack) {
      store32(stream(), walk_.at(pack), as_words(pool_.sum(pack)));
      if (!weights) continue;
      store32(stream() + launch_.pool_plane, walk_.at(pack), as_words(pool_.importance(pack)));
    }
    // Every tile of the bucket writes the same two numbers.
    if (is_first_worker()) stream_totals()[0] = pool_.weight, stream_totals()[1] = pool_.members;
  }

 private:
  // Gradients are pooled; enough members gave for them to be blended; weights are blended.
  static constexpr int kShares = 1, kBlends = 2, kSyncs = 4;

  MMOPT_INLINE bool is_due(int what) const { return kPeers && due_ & what; }
  MMOPT_INLINE bool gathers() const { return is_due(kSyncs) && !launch_.pool; }

  MMOPT_INLINE const ModelRow& decided() const { return *global<const ModelRow>(launch_.models); }

  MMOPT_INLINE const MemberRow& member_row(int index) const {
    return global<const MemberRow>(launch_.members)[place_.member + index];
  }

  MMOPT_INLINE int64_t stream() const { return launch_.pool + 4 * member_row(0).stream_offset; }

  MMOPT_INLINE float* stream_totals() const {
    return global<float>(launch_.pool_totals) + 2 * member_row(0).stream_bucket;
  }

  // The pool that the ranks have completed.
  MMOPT_INLINE void receive(bool weights) {
    pool_.weight = stream_totals()[0], pool_.members = int(stream_totals()[1]);
    for (int pack = 0; pack < walk_.packs(); ++pack) {
      const Cursor at = walk_.at(pack);
      pool_.sum(pack) = as_floats(fetch32(stream(), at));
      if (weights) pool_.importance(pack) = as_floats(fetch32(stream() + launch_.pool_plane, at));
    }
  }

  MMOPT_INLINE int index_of(int turn) const {
    return kPeers ? walk_.first_member() + turn * walk_.member_stride() : turn;
  }

  // Among peers a GPU has too few registers to keep addresses through exact arithmetic.
  MMOPT_INLINE Tensor found_again(const Tensor& member, int turn) {
    if (!(kPeers && kOnGpu && !kRough)) return member;
    walk_.forget(due_);
    return Tensor(tasks_[index_of(turn)]);
  }

  // This worker's members. `turn` counts them.
  template <class Body>
  MMOPT_INLINE void for_each_member(const Body& body) {
    MMOPT_NO_UNROLL
    for (int turn = 0;; ++turn) {
      if (kPeers) walk_.forget(due_);
      const int index = index_of(turn);
      if (index >= members_) return;
      if constexpr (kPeers && kOnGpu) {
        body(Tensor(tasks_[index]), index, turn);  // a copy would take too many registers
      } else {
        const Task<Rule> task = read_only(tasks_ + index);
        body(Tensor(task), index, turn);
      }
    }
  }

  // A finite norm has vouched for each gradient that is given, so no element needs a check.
  MMOPT_INLINE void gather_gradients() {
    // Four packs of float32 would not leave a GPU enough registers.
    constexpr int kAtOnce = Known<kVariant>::kWeights == Format::kBfloat16 ? kBatch : 2;
    constexpr int kWanted = TensorFlags::kGives | TensorFlags::kSteps;
    pool_.start_gradients(walk_);
    const int stride = walk_.member_stride();
    MMOPT_NO_UNROLL
    for (int i = walk_.first_member(), turn = 0; i < members_;
         i += kAtOnce * stride, turn += kAtOnce) {
      Gradient<kVariant> grads[kAtOnce];
      float weights[kAtOnce];
      Array params[kAtOnce];
      MMOPT_UNROLL
      for (int k = 0; k < kAtOnce; ++k) {
        const bool exists = i + k * stride < members_;
        const Task<Rule>& task = tasks_[exists ? i + k * stride : i];
        grads[k] = Gradient<kVariant>::of(task), weights[k] = task.factors.weight;
        params[k] = Array::of<Known<kVariant>::kWeights>(task.row().param);
        if (!exists) grads[k].flags = 0;
        if (grads[k].flags & TensorFlags::kGives) pool_.weight += weights[k], ++pool_.members;
      }
      for (int pack = 0; pack < walk_.packs(); ++pack) {
        const Cursor at = walk_.at(pack);
        Raw raw[kAtOnce];
        MMOPT_UNROLL
        for (int k = 0; k < kAtOnce; ++k) {
          if (grads[k].flags & kWanted) raw[k] = grads[k].array.fetch(at);
          params[k].prefetch(at.first);  // or a CPU's memory would idle in this loop
        }
        Floats sum = pool_.sum(pack);
        MMOPT_UNROLL
        for (int k = 0; k < kAtOnce; ++k) {
          if (!(grads[k].flags & kWanted)) continue;
          const Floats grad = grads[k].decode(raw[k]);
          if (pool_.holds(turn + k)) pool_.hold(turn + k, grad);
          if (grads[k].flags & TensorFlags::kGives) {
            sum = multiply_add<kRough>(grad, splat(weights[k]), sum);
          }
        }
        pool_.sum(pack) = sum;
      }
    }
    pool_.combine_gradients(walk_);
  }

  // Leaves the shared gradient as the pool's target.
  MMOPT_INLINE void share() {
    if (!kPeers || !(launch_.roles & Role::kShares) || !decided().share_due) return;
    if (launch_.pool) {
      receive(false);
    } else {
      gather_gradients();
    }
    due_ = pool_.members > 1 && pool_.weight > 0 ? kShares | kBlends : kShares;
    if (!is_due(kBlends)) return;
    const bool divides = !global<const Header>(launch_.header)->share_sum;
    const Floats factor = splat(divides ? 1 / pool_.weight : 1);
    for (int pack = 0; pack < walk_.packs(); ++pack) {
      pool_.set_target(pack, pool_.sum(pack) * factor);
    }
  }

  template <int kReads>
  MMOPT_INLINE auto operands(const Tensor& member, const Cursor& at,
                             const typename Tensor::Ranges& ranges, int pack, int turn) const {
    const bool held = is_due(kShares) && !launch_.pool && pool_.holds(turn);
    auto x = member.template load<kReads>(at, ranges, !held);
    if (!is_due(kShares)) return x;
#ifdef MMOPT_GPU
    if (kRough) send_loads();  // or the weight's would wait until the gradient is blended
#endif
    member.grad.array.prefetch(at.first + span_);  // for the next pool
    if (held) x.grad = pool_.held(turn);
    if (const float ratio = member.task.factors.share; is_due(kBlends) && ratio != 0) {
      x.grad = multiply_add<kRough>(splat(ratio), pool_.target(pack) - x.grad, x.grad);
    }
    return x;
  }

  // A tuned rule's whole, aligned packs get code of their own, with no branch between its loads.
  MMOPT_INLINE void step(const Tensor& member, int turn) {
    if constexpr (Rule::kTuned && kVariant != Variant::kAny) {
      if (walk_.is_whole(member.has(TensorFlags::kAligned))) {
        return step<true>(member, turn);
      }
    }
    step<false>(member, turn);
  }

  template <bool kWhole>
  MMOPT_INLINE void step(const Tensor& member, int turn) {
    const auto cursor = [&](int pack) { return kWhole ? walk_.at(pack).whole() : walk_.at(pack); };
    const bool writes = Rule::kWritesParam && member.has(TensorFlags::kWritable);
    ArrayOf<Floats, Rule::kCoefs> coefs;
    member.spread_coefs(coefs);
    const Hashes hashes(walk_, member.key());
    // An 8-bit slot can be stored only when its whole block is known. Rounding gains by waiting:
    // with the rule it makes a chain of dependent operations too long for a CPU to overlap.
    constexpr int kRun = kRough || Tensor::kMayHaveCodes ? kBlockPacks : 1;
    for (int first = 0; first < walk_.packs(); first += kRun) {
      const int packs = int(lesser(kRun, walk_.packs() - first));
      const auto ranges = member.template ranges<Rule::kUpdateReads>(cursor(first));
      typename Tensor::Operands x[kRun];
      for (int k = 0; k < packs; ++k) {
        x[k] = operands<Rule::kUpdateReads>(member, cursor(first + k), ranges, first + k, turn);
        Rule::template update<kRough>(coefs, x[k].param, x[k].grad, x[k].slots);
      }
      for (int k = 0; k < packs; ++k) {
        const Tensor out = found_again(member, turn);
        const Cursor at = cursor(first + k);
        const Draws draws = out.draws(at, hashes);
        out.store_state(at, x[k], draws);
        const bool holds = gathers() && pool_.holds(turn);
        if (writes && holds) pool_.hold(turn, x[k].param);
        if (writes && !holds) out.store_param(at, x[k].param, draws);
      }
      if constexpr (Tensor::kMayHaveCodes) {
        member.store_codes(x, packs, [&](int k) { return cursor(first + k); }, hashes);
      }
    }
  }

  // NaN, inf and values whose square overflows are left out, and so is their importance.
  MMOPT_INLINE void gather_weight(const Tensor& member, int turn) {
    if (!member.has(TensorFlags::kPresent)) return;
    ++pool_.members;
    const bool held = pool_.holds(turn) && Rule::kWritesParam && member.has(TensorFlags::kSteps) &&
                      member.has(TensorFlags::kWritable);
    const Floats importance = splat(member.task.factors.weight);
    for (int pack = 0; pack < walk_.packs(); ++pack) {
      const Cursor at = walk_.at(pack);
      member.prefetch_slot(0, at.first + span_);  // sync itself needs only the cache
      const Floats value = held ? pool_.held(turn) : member.load_param(at);
      if (!held && pool_.holds(turn)) pool_.hold(turn, value);
      Floats &sum = pool_.sum(pack), &total = pool_.importance(pack);
      if (surely_all_below(value, float(kPoolLimit))) {
        sum = multiply_add<kRough>(value, importance, sum), total = total + importance;
        continue;
      }
      const Mask counts = magnitude(value) < splat(float(kPoolLimit));
      sum = sum + zero_unless(counts, value * importance);
      total = total + zero_unless(counts, importance);
    }
  }

  MMOPT_INLINE void gather_weights() {
    pool_.start_weights(walk_);
    for_each_member([&](const Tensor& member, int, int turn) { gather_weight(member, turn); });
  }

  MMOPT_INLINE void sync() {
    if (gathers()) {
      if constexpr (kOnGpu) gather_weights();
      pool_.combine_weights(walk_);
    } else {
      receive(true);
    }
    const float ratio = float(decided().sync);
    for (int pack = 0; pack < walk_.packs(); ++pack) {
      // With no importance at all this is NaN: there is no target.
      const Floats mean = divide<kRough>(pool_.sum(pack), pool_.importance(pack));
      pool_.set_target(pack, pool_.members > 1 ? mean : not_a_number());
    }
    for_each_member([&](const Tensor& member, int /*index*/, int turn) {
      const bool held = !launch_.pool && pool_.holds(turn);
      const Hashes hashes(walk_, member.key(Noise::kSync));
      for (int pack = 0; member.has(TensorFlags::kWritable) && pack < walk_.packs(); ++pack) {
        const Cursor at = walk_.at(pack);
        member.prefetch_slot(1, at.first + span_);
        const Floats value = held ? pool_.held(turn) : member.load_param(at);
        Floats moved = multiply_add<kRough>(splat(ratio), pool_.target(pack) - value, value);
        // A value with no target stays as it is, and so does an infinite one.
        if (!surely_all_below(moved, INFINITY)) moved = select(moved == moved, moved, value);
        member.store_param(at, moved, member.draws(at, hashes, Noise::kSync));
      }
    });
  }

  // Of the weight as it was stored, which is still in cache. A change below half the last bit would
  // be lost, so up to that much noise is added to it.
  MMOPT_INLINE void average(const Tensor& member) const {
    const Task<Rule>& task = member.task;
    const Array mean = Array::of<Format::kFloat32>(task.row().average);
    const Floats rate = splat(task.factors.average_rate);
    const Floats dither = splat(float(int32_t(task.row().key >> 32)) * 0x1p-55f);
    for (int pack = 0; pack < walk_.packs(); ++pack) {
      const Cursor at = walk_.at(pack);
      const Floats old = mean.decode(mean.stream(at));
      const Floats change = rate * (member.load_param(at) - old);
      const Floats binade = as_floats(as_words(old) & words(kInfinityBits));
      const Floats noise = zero_unless(change != splat(0), binade * dither);
      mean.store(at, old + (change + noise), false, words(0));
    }
  }

  const Launch& launch_;
  Pool& pool_;
  const TileRow place_;
  const Task<Rule>* const tasks_;
  const int span_, members_;
  const int64_t first_;
  Walk walk_;
  int due_ = 0;
};

}  // namespace mmopt::MMOPT_TARGET
