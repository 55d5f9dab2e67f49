// Loads and stores by format. A load has two parts, so that a GPU can have all of a member's loads
// in flight before it waits for any: `fetch` asks for the bytes, `decode` makes them float32.
#pragma once

#include "core/operand.h"
#include "core/rounding.h"

namespace mmopt::MMOPT_TARGET {

// Elements. On Zen 5, 256 to 1024 are alike, and take up to a quarter off a step.
constexpr int kAhead = 384;

// What each Variant fixes. kReadFormat stands for a format that is read from the operand.
constexpr int kReadFormat = -1;

template <int kVariant>
struct Known {
  static constexpr bool kAny = kVariant == Variant::kAny;
  static constexpr bool kHasCodes =
      kVariant == Variant::kFloat32Int8 || kVariant == Variant::kBfloat16Int8;
  static constexpr bool kWideWeights =
      kVariant == Variant::kFloat32 || kVariant == Variant::kFloat32Int8;
  static constexpr int kWeights = kAny           ? kReadFormat
                                  : kWideWeights ? Format::kFloat32
                                                 : Format::kBfloat16;
  // Arithmetic may be approximate where its results are about to lose 16 bits or more.
  static constexpr bool kRough = !kAny && kVariant != Variant::kFloat32;
};

// Of float32, bfloat16 or float16.
struct Array {
  int64_t address;
  int format;

  template <int kFormat>
  static MMOPT_INLINE Array of(int64_t operand) {
    if (kFormat == Format::kFloat32) return {operand, kFormat};
    return {address_of(operand), kFormat == kReadFormat ? format_of(operand) : kFormat};
  }

  MMOPT_INLINE Raw fetch(const Cursor& at) const {
    return format == Format::kFloat32 ? fetch32(address, at) : fetch16(address, at);
  }

  MMOPT_INLINE void prefetch(int64_t element) const {
    prefetch_line(address + element * (format == Format::kFloat32 ? 4 : 2));
  }

  // A fetch from memory, not cache.
  MMOPT_INLINE Raw stream(const Cursor& at) const {
    prefetch(at.first + kAhead);
    return fetch(at);
  }

  MMOPT_INLINE Floats decode(const Raw& raw) const {
    if (format == Format::kFloat32) return as_floats(raw);
    return format == Format::kBfloat16 ? as_floats(high16(raw)) : from_float16(low16(raw));
  }

  MMOPT_INLINE void store(const Cursor& at, Floats x, bool stochastic, Words noise) const {
    if (format == Format::kFloat32) return store32(address, at, as_words(x));
    if (format == Format::kBfloat16) {
      return store_high16(address, at, stochastic ? to_bfloat16(x, noise) : to_bfloat16(x));
    }
    store_low16(address, at, stochastic ? to_float16(x, noise) : to_float16(x));
  }
};

// A parameter and its master, if it has one: the low half for bfloat16, a full copy for float16.
struct Weights {
  Array visible;
  int64_t master;
  bool has_master;

  struct Fetched {
    Raw visible, master;
  };

  MMOPT_INLINE Fetched fetch(const Cursor& at) const {
    Fetched raw{visible.fetch(at), {}};
    if (has_master) raw.master = is_split() ? fetch16(master, at) : fetch32(master, at);
    return raw;
  }

  MMOPT_INLINE Fetched stream(const Cursor& at) const {
    visible.prefetch(at.first + kAhead);
    if (has_master) prefetch_line(master + (at.first + kAhead) * (is_split() ? 2 : 4));
    return fetch(at);
  }

  MMOPT_INLINE Floats decode(const Fetched& raw) const {
    const Floats value = visible.decode(raw.visible);
    if (!has_master) return value;
    if (is_split()) return join_halves(value, low16(raw.master));
    // A copy that no longer rounds to the parameter has been overruled by an outside edit.
    const Floats copy = as_floats(raw.master);
    return select(to_float16(copy) == low16(raw.visible), copy, value);
  }

  MMOPT_INLINE void store(const Cursor& at, Floats x, bool stochastic, Words noise) const {
    if (!has_master) return visible.store(at, x, stochastic, noise);
    if (is_split()) {
      store_high16(visible.address, at, high_half(x));
      return store_low16(master, at, as_words(x));
    }
    store_low16(visible.address, at, to_float16(x));
    store32(master, at, as_words(x));
  }

  MMOPT_INLINE bool is_split() const { return visible.format == Format::kBfloat16; }
};

}  // namespace mmopt::MMOPT_TARGET
