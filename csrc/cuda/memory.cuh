// Where a thread's eight elements lie, and how it moves them: 128 bits at a time if the array is
// aligned, else one by one. Each array decides for itself, so that a gradient that is a view into
// a flat buffer does not slow the accesses to its parameter and state.
#pragma once

#include "cuda/lanes.cuh"

namespace mmopt::gpu {

// Tells the compiler that an address from a table is global memory, for LDG in place of LD.
template <class T>
MMOPT_INLINE T* global(int64_t address) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// A copy of a task, by loads of 128 bits that all go out together. Those not used are dropped.
template <class T>
MMOPT_INLINE T read_only(const T* from) {
  T copy;
  MMOPT_UNROLL
  for (int i = 0; i < int(sizeof(T) / 16); ++i) {
    const uint4 quad = __ldg(reinterpret_cast<const uint4*>(from) + i);
    memcpy(reinterpret_cast<char*>(&copy) + 16 * i, &quad, 16);
  }
  return copy;
}

// Two runs of four elements, `gap` apart.
struct Cursor {
  int64_t first;
  int remaining;  // elements from `first` to the end of the tile
  int gap;
  bool known_full = false, known_aligned = false;

  MMOPT_INLINE int offset(int lane) const { return lane < 4 ? lane : gap + lane - 4; }
  MMOPT_INLINE bool has(int lane) const { return known_full || offset(lane) < remaining; }
  MMOPT_INLINE Cursor full() const { return {first, kTile, gap, true, known_aligned}; }
  MMOPT_INLINE Cursor whole() const { return {first, kTile, gap, true, true}; }

  MMOPT_INLINE Cursor shifted(int64_t by) const {
    return {first + by, remaining, gap, known_full, known_aligned};
  }

  MMOPT_INLINE bool is_vector(int64_t address) const {
    return has(kLanes - 1) && (known_aligned || address % 16 == 0);
  }

  MMOPT_INLINE Floats zero_beyond(const Floats& x) const {
    MMOPT_LANEWISE(Floats, has(i) ? x.lane[i] : 0);
  }

  // Noise is drawn only where the eight elements are adjacent.
  template <class Function>
  MMOPT_INLINE Words within_eight(const Function& of) const {
    MMOPT_LANEWISE(Words, of(i));
  }
};

// A block is kTile / span groups of threads, and each group takes `span` elements of one member.
//
// Narrow arrays need a thread's elements `adjacent` to fill a vector. Without them its two runs are
// set apart, so that in each access eight threads cover one line of cache.
class Walk {
 public:
  MMOPT_INLINE Walk(int64_t first, int size, int span, bool adjacent)
      : first_(first), size_(size), span_(span), adjacent_(adjacent), thread_(threadIdx.x) {}

  // Has the compiler work out anew all that follows from the thread's number and from `flags`. It
  // would otherwise keep it from one member to the next, in registers that the rule needs.
  MMOPT_INLINE void forget(int& flags) {
    thread_ = threadIdx.x;
    asm volatile("" : "+r"(thread_), "+r"(flags));
  }

  // Even if it lies beyond the tensor: out of a true loop the compiler would hoist too much.
  static MMOPT_INLINE int packs() { return 1; }

  MMOPT_INLINE Cursor at(int /*pack*/) const {
    const int lane = lane_in_group(), start = lane * kLanes - (adjacent_ ? 0 : (lane & 7) * 4);
    return {first_ + uint32_t(start), size_ - start, adjacent_ ? 4 : 32};
  }

  // The same for all threads of a warp that work on one member.
  MMOPT_INLINE bool is_whole(bool aligned) const {
    return aligned && size_ >= min(span_, ((lane_in_group() | (kWarp - 1)) + 1) * kLanes);
  }

  MMOPT_INLINE int width() const { return unsigned(span_) / kLanes; }
  MMOPT_INLINE int lane_in_group() const { return thread_ & (width() - 1); }
  MMOPT_INLINE int first_member() const { return (thread_ << groups_log()) / kThreads; }
  MMOPT_INLINE int member_stride() const { return 1 << groups_log(); }

 private:
  MMOPT_INLINE int groups_log() const { return __clz(span_) - __clz(kTile); }

  int64_t first_;
  int size_, span_;
  bool adjacent_;
  unsigned thread_;
};

// Bytes as they lie in memory. Unpacking them would wait for the load.
using Raw = Words;

// The intrinsics name global memory, which the compiler often fails to infer. They also keep a wide
// store from being merged with the narrow path's, and split into four.
MMOPT_INLINE void read128(const void* from, uint32_t* to) {
  const uint4 quad = __ldca(static_cast<const uint4*>(from));
  to[0] = quad.x, to[1] = quad.y, to[2] = quad.z, to[3] = quad.w;
}

MMOPT_INLINE void write128(void* to, const uint32_t* from) {
  __stwb(static_cast<uint4*>(to), make_uint4(from[0], from[1], from[2], from[3]));
}

// For a pack that is cut short, or not aligned.
template <class Item>
MMOPT_SELDOM Raw read_each(const Item* from, int remaining, int gap) {
  constexpr int kPerWord = 4 / sizeof(Item);
  const Cursor at{0, remaining, gap};
  Raw raw{};
  MMOPT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    const uint32_t item = at.has(i) ? from[at.offset(i)] : 0;
    raw.lane[i / kPerWord] |= item << 32 / kPerWord * (i % kPerWord);
  }
  return raw;
}

template <class Item>
MMOPT_SELDOM void write_each(Item* to, int remaining, int gap, Raw raw) {
  constexpr int kPerWord = 4 / sizeof(Item);
  const Cursor at{0, remaining, gap};
  MMOPT_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (at.has(i)) to[at.offset(i)] = raw.lane[i / kPerWord] >> 32 / kPerWord * (i % kPerWord);
  }
}

// Selectors of __byte_perm that join parts of two words.
constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632, kOddBytes = 0x7531;

MMOPT_INLINE Raw join_pairs(const Words& x, uint32_t selector) {
  MMOPT_LANEWISE(Raw,
                 i < 4 ? __byte_perm(x.lane[2 * i % 8], x.lane[(2 * i + 1) % 8], selector) : 0);
}

MMOPT_INLINE Words high16(const Raw& raw) {
  MMOPT_LANEWISE(Words, i % 2 ? raw.lane[i / 2] & 0xFFFF0000 : raw.lane[i / 2] << 16);
}

MMOPT_INLINE Words low16(const Raw& raw) {
  MMOPT_LANEWISE(Words, i % 2 ? raw.lane[i / 2] >> 16 : raw.lane[i / 2] & 0xFFFF);
}

MMOPT_INLINE Words low8(const Raw& raw) {
  MMOPT_LANEWISE(Words, __byte_perm(raw.lane[i / 4], 0, 0x4440 + i % 4));
}

MMOPT_INLINE Words signed_low8(const Raw& raw) {
  MMOPT_LANEWISE(Words, int8_t(raw.lane[i / 4] >> 8 * (i % 4)));
}

// Other warps hide a GPU's latency.
MMOPT_INLINE void prefetch_line(int64_t /*address*/) {}

MMOPT_INLINE Raw fetch32(int64_t address, const Cursor& at) {
  const uint32_t* from = global<const uint32_t>(address) + at.first;
  if (!at.is_vector(address)) return read_each(from, at.remaining, at.gap);
  Raw raw;
  read128(from, raw.lane);
  read128(from + at.gap, raw.lane + 4);
  return raw;
}

MMOPT_INLINE Raw fetch16(int64_t address, const Cursor& at) {
  const uint16_t* from = global<const uint16_t>(address) + at.first;
  if (!at.is_vector(address)) return read_each(from, at.remaining, at.gap);
  Raw raw{};
  read128(from, raw.lane);
  return raw;
}

MMOPT_INLINE Raw fetch8(int64_t address, const Cursor& at) {
  const uint8_t* from = global<const uint8_t>(address) + at.first;
  if (!at.is_vector(address)) return read_each(from, at.remaining, at.gap);
  const uint2 pair = __ldca(reinterpret_cast<const uint2*>(from));
  return {pair.x, pair.y};
}

MMOPT_INLINE void store32(int64_t address, const Cursor& at, const Words& bits) {
  uint32_t* to = global<uint32_t>(address) + at.first;
  if (!at.is_vector(address)) return write_each(to, at.remaining, at.gap, bits);
  write128(to, bits.lane);
  write128(to + at.gap, bits.lane + 4);
}

MMOPT_INLINE void store16(int64_t address, const Cursor& at, const Raw& raw) {
  uint16_t* to = global<uint16_t>(address) + at.first;
  if (!at.is_vector(address)) return write_each(to, at.remaining, at.gap, raw);
  write128(to, raw.lane);
}

MMOPT_INLINE void store_high16(int64_t address, const Cursor& at, const Words& bits) {
  store16(address, at, join_pairs(bits, kHighHalves));
}

MMOPT_INLINE void store_low16(int64_t address, const Cursor& at, const Words& bits) {
  store16(address, at, join_pairs(bits, kLowHalves));
}

// Each code is the top byte of its word.
MMOPT_INLINE void store8(int64_t address, const Cursor& at, const Words& codes) {
  uint8_t* to = global<uint8_t>(address) + at.first;
  const Raw raw = join_pairs(join_pairs(codes, kHighHalves), kOddBytes);
  if (!at.is_vector(address)) return write_each(to, at.remaining, at.gap, raw);
  __stwb(reinterpret_cast<uint2*>(to), make_uint2(raw.lane[0], raw.lane[1]));
}

}  // namespace mmopt::gpu
