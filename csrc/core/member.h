// One tensor of a bucket: its task, and its loads and stores.
#pragma once

#include "core/codes.h"
#include "core/prepare.h"
#include "core/storage.h"

namespace mmopt::MMOPT_TARGET {

// All that pooling needs of a member's gradient.
template <int kVariant>
struct Gradient {
  Array array;
  float scale;
  int flags;

  template <class Rule>
  static MMOPT_INLINE Gradient of(const Task<Rule>& task) {
    return {Array::of<Known<kVariant>::kWeights>(task.row().grad), task.factors.scale,
            int(task.row().flags)};
  }

  MMOPT_INLINE Floats decode(const Raw& raw) const {
    Floats grad = array.decode(raw);
    if (MMOPT_UNLIKELY(flags & TensorFlags::kPrescaled)) grad = grad * splat(float(kPrescale));
    return grad * splat(scale);
  }
};

template <class Rule, int kVariant>
class Member {
  using Fixed = Known<kVariant>;
  static constexpr int kSlots = Rule::kSlots;

 public:
  static constexpr bool kMayHaveCodes = Fixed::kHasCodes || (Fixed::kAny && Rule::kCodedSlots);

  // What the rule reads and overwrites, for one pack.
  struct Operands {
    Floats param, grad;
    ArrayOf<Floats, kSlots> slots;
  };

  // Of one block of each 8-bit slot.
  struct Ranges {
    ArrayOf<uint32_t, kSlots> of;
  };

  MMOPT_INLINE explicit Member(const Task<Rule>& task)
      : task(task),
        grad(Gradient<kVariant>::of(task)),
        param{Array::of<Fixed::kWeights>(task.row().param), address_of(task.row().master),
              Fixed::kAny ? task.row().master != 0 : kVariant == Variant::kBfloat16Master} {}

  MMOPT_INLINE bool has(int flag) const { return grad.flags & flag; }

  MMOPT_INLINE void spread_coefs(Floats* out) const {
    MMOPT_UNROLL
    for (int i = 0; i < Rule::kCoefs; ++i) out[i] = splat(task.coefs[i]);
  }

  MMOPT_INLINE Floats load_param(const Cursor& at) const { return param.decode(param.fetch(at)); }

  MMOPT_INLINE void prefetch_slot(int i, int64_t element) const {
    if (i < kSlots && has_slot(i) && !is_coded(i)) slot(i).prefetch(element);
  }

  // `kReads` has a bit for each operand that will be used. The compiler would drop a needless
  // load, but not its prefetch.
  template <int kReads>
  MMOPT_INLINE Ranges ranges(const Cursor& at) const {
    Ranges found = {};
    MMOPT_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      const bool is_read = kReads & 4 << i && has_slot(i) && is_coded(i) && at.remaining > 0;
      if (is_read) found.of[i] = *range_at(i, at.first);
    }
    return found;
  }

  template <int kReads>
  MMOPT_INLINE Operands load(const Cursor& at, const Ranges& ranges, bool wants_grad) const {
    const Weights::Fetched raw_param = kReads & 1 ? param.stream(at) : Weights::Fetched{};
    const Raw raw_grad = kReads & 2 && wants_grad ? grad.array.stream(at) : Raw{};
    ArrayOf<Raw, kSlots> raw = {};
    MMOPT_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (!(kReads & 4 << i && has_slot(i))) continue;
      if (!is_coded(i)) {
        raw[i] = slot(i).stream(at);
      } else if (at.remaining > 0) {
        prefetch_line(slot(i).address + at.first + 2 * kAhead);
        raw[i] = fetch8(slot(i).address, at);
      }
    }
    Operands x;
    x.param = param.decode(raw_param);
    x.grad = wants_grad ? grad.decode(raw_grad) : splat(0);
    MMOPT_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      x.slots[i] = !is_coded(i)     ? slot(i).decode(raw[i])
                   : is_positive(i) ? PositiveCodes::decode(raw[i], ranges.of[i])
                                    : SignedCodes::decode(raw[i], ranges.of[i]);
    }
    return x;
  }

  // All but the weight and the 8-bit slots.
  MMOPT_INLINE void store_state(const Cursor& at, const Operands& x, const Draws& draws) const {
    if (Rule::kStoresGrad) {
      Array::of<Fixed::kWeights>(task.row().out).store(at, x.grad, false, words(0));
    }
    MMOPT_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (Rule::kStoredSlots >> i & 1 && has_slot(i) && !is_coded(i))
        slot(i).store(at, x.slots[i], stochastic(), draws.take(1 + i));
    }
  }

  MMOPT_INLINE void store_param(const Cursor& at, Floats value, const Draws& draws) const {
    param.store(at, value, stochastic(), draws.take(0));
  }

  // The 8-bit slots of one block, whose `packs` this worker has at `cursor(0)` and on. Signed slots
  // take the reach of the second moments, or their rounding could be divided by a far smaller root.
  template <class Cursors>
  MMOPT_INLINE void store_codes(const Operands* x, int packs, Cursors cursor,
                                const Hashes& hashes) const {
    constexpr bool kSignedDecide = !(Rule::kCodedSlots & Rule::kPositiveSlots);
    int traded = 0;
    MMOPT_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (!is_coded(i) || !is_positive(i)) continue;
      const int own = store_slot<PositiveCodes, true>(i, x, packs, cursor, hashes, 0);
      traded = own > traded ? own : traded;
    }
    MMOPT_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      if (!is_coded(i) || is_positive(i)) continue;
      store_slot<SignedCodes, kSignedDecide>(i, x, packs, cursor, hashes, traded);
    }
  }

  MMOPT_INLINE bool is_coded(int i) const {
    if (!kMayHaveCodes || !(Rule::kCodedSlots >> i & 1)) return false;
    return Fixed::kHasCodes || format_of(task.words[task.kFirstSlot + i]) >= Format::kSigned8;
  }

  // `offset` sets apart the uses of one step's noise.
  MMOPT_INLINE uint32_t key(uint32_t offset = 0) const { return uint32_t(task.row().key) + offset; }

  MMOPT_INLINE Draws draws(const Cursor& at, const Hashes& hashes, uint32_t offset = 0) const {
    return Draws(at, hashes.of(at, key(offset)));
  }

  const Task<Rule>& task;
  const Gradient<kVariant> grad;
  const Weights param;

 private:
  MMOPT_INLINE bool stochastic() const { return !Fixed::kAny || has(TensorFlags::kStochastic); }
  static MMOPT_INLINE bool is_positive(int i) { return Rule::kPositiveSlots >> i & 1; }

  MMOPT_INLINE bool has_slot(int i) const {
    return !(Rule::kOptionalSlots >> i & 1) || task.words[task.kFirstSlot + i];
  }

  // State is never float16.
  MMOPT_INLINE Array slot(int i) const {
    const int64_t operand = task.words[task.kFirstSlot + i];
    const bool wide = Fixed::kAny ? !format_of(operand) : kVariant == Variant::kFloat32;
    return {address_of(operand), wide ? Format::kFloat32 : Format::kBfloat16};
  }

  MMOPT_INLINE uint32_t* range_at(int i, int64_t element) const {
    return global<uint32_t>(address_of(task.words[task.kFirstRanges + i])) +
           uint64_t(element) / kBlock;
  }

  // Returns the bits that it traded, which are those given unless it `kDecides`.
  template <class Codec, bool kDecides, class Cursors>
  MMOPT_INLINE int store_slot(int i, const Operands* x, int packs, Cursors cursor,
                              const Hashes& hashes, int traded) const {
    const auto value = [&](int pack) { return cursor(pack).zero_beyond(x[pack].slots[i]); };
    const Extent extent = extent_of<Codec, kDecides>(value, packs);
    if (kDecides && MMOPT_UNLIKELY(extent.most - extent.least > Codec::kReach)) {
      const int for_idle = Codec::traded_for_idle(*range_at(i, cursor(0).first), extent.most);
      const auto gradient = [&](int pack) { return x[pack].grad; };
      traded = bits_to_trade<Codec>(value, gradient, packs, extent.most, for_idle);
    }
    const uint32_t range = Codec::range_of(extent, traded) | extent.special;
    if (cursor(0).first % kBlock == 0 && cursor(0).remaining > 0) {
      *range_at(i, cursor(0).first) = range;
    }
    for (int pack = 0; pack < packs; ++pack) {
      const Cursor at = cursor(pack);
      store8(slot(i).address, at, Codec::encode(value(pack), range, draws(at, hashes).take(1 + i)));
    }
    return traded;
  }
};

}  // namespace mmopt::MMOPT_TARGET
