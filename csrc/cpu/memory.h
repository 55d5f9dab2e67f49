// Where a thread's packs lie, and how it moves them.
#pragma once

#include "cpu/lanes.h"

namespace mmopt::MMOPT_TARGET {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Raw = Words;  // an element in the low bits of each lane; but see fetch16

template <class T>
MMOPT_INLINE T* global(int64_t address) {
  return reinterpret_cast<T*>(address);
}

// A copy, which the compiler knows that no store of the kernel can change.
template <class T>
MMOPT_INLINE T read_only(const T* from) {
  return *from;
}

struct Cursor {
  int64_t first;
  int remaining;  // elements from `first` to the end of the tile
  unsigned within_tile;

  MMOPT_INLINE bool is_full() const { return __builtin_expect(remaining >= kLanes, 1); }
  MMOPT_INLINE Cursor full() const { return {first, kLanes, within_tile}; }
  MMOPT_INLINE Cursor whole() const { return full(); }  // alignment is no matter here
  MMOPT_INLINE Cursor shifted(int64_t by) const { return {first + by, remaining, within_tile}; }

  MMOPT_INLINE Floats zero_beyond(Floats x) const {
    return is_full() ? x : zero_unless(lane_numbers() < words(remaining), x);
  }

  // In each lane, `of` its element's number modulo 8.
  template <class Function>
  MMOPT_INLINE Words within_eight(const Function& of) const {
    if (kLanes < 8 && first & 4) return from_lanes([&](int i) { return of(i + 4); });
    return from_lanes([&](int i) { return of(i % 8); });
  }
};

// One thread takes the whole tile, member after member and pack after pack.
class Walk {
 public:
  MMOPT_INLINE Walk(int64_t first, int size, int /*span*/, bool /*adjacent*/)
      : first_(first), size_(size) {}
  MMOPT_INLINE int packs() const { return unsigned(size_ + kLanes - 1) / kLanes; }
  MMOPT_INLINE Cursor at(int pack) const {
    return {first_ + pack * kLanes, size_ - pack * kLanes, unsigned(pack * kLanes)};
  }
  MMOPT_INLINE bool is_whole(bool /*aligned*/) const { return size_ % kLanes == 0; }
  MMOPT_INLINE void forget(int& /*flags*/) {}
  MMOPT_INLINE int first_member() const { return 0; }
  MMOPT_INLINE int member_stride() const { return 1; }

 private:
  int64_t first_;
  int size_;
};

// The last pack of a tensor goes through the same arithmetic as the rest, padded with zeros.
template <class Pack, class Item>
MMOPT_INLINE Pack read(int64_t address, const Cursor& at) {
  const Item* from = global<const Item>(address) + at.first;
  Pack pack;
  if (at.is_full()) {
    std::memcpy(&pack, from, sizeof(pack));
    return pack;
  }
#if defined(__AVX512F__)
  const __mmask16 live = (1u << at.remaining) - 1;
  if constexpr (sizeof(Item) == 4) return (Pack)_mm512_maskz_loadu_epi32(live, from);
  if constexpr (sizeof(Item) == 2) return (Pack)_mm256_maskz_loadu_epi16(live, from);
  if constexpr (sizeof(Item) == 1) return (Pack)_mm_maskz_loadu_epi8(live, from);
#else
  Item items[kLanes] = {};
  std::memcpy(items, from, at.remaining * sizeof(Item));
  std::memcpy(&pack, items, sizeof(pack));
  return pack;
#endif
}

template <class Item, class Pack>
MMOPT_INLINE void write(int64_t address, const Cursor& at, Pack pack) {
  Item* to = global<Item>(address) + at.first;
  if (at.is_full()) {
    std::memcpy(to, &pack, sizeof(pack));
    return;
  }
#if defined(__AVX512F__)
  const __mmask16 live = (1u << at.remaining) - 1;
  if constexpr (sizeof(Item) == 4) _mm512_mask_storeu_epi32(to, live, (__m512i)pack);
  if constexpr (sizeof(Item) == 2) _mm256_mask_storeu_epi16(to, live, (__m256i)pack);
  if constexpr (sizeof(Item) == 1) _mm_mask_storeu_epi8(to, live, (__m128i)pack);
#else
  Item items[kLanes];
  std::memcpy(items, &pack, sizeof(pack));
  std::memcpy(to, items, at.remaining * sizeof(Item));
#endif
}

MMOPT_INLINE Raw fetch32(int64_t address, const Cursor& at) {
  return read<Words, uint32_t>(address, at);
}

#if defined(__AVX512F__)
// These stay packed, since one permutation both widens them and moves them up.
MMOPT_INLINE Raw fetch16(int64_t address, const Cursor& at) {
  return (Words)_mm512_castsi256_si512((__m256i)read<Halves, uint16_t>(address, at));
}

MMOPT_INLINE Words high16(Raw raw) {
  return (Words)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)(lane_numbers() << 16),
                                               (__m512i)raw);
}

MMOPT_INLINE Words low16(Raw raw) {
  return (Words)_mm512_cvtepu16_epi32(_mm512_castsi512_si256((__m512i)raw));
}
#elif defined(__AVX2__)
// The load itself copies them to both halves of the register, so one shuffle does the rest. A
// selector of 0x80 gives a zero byte.
MMOPT_INLINE Raw fetch16(int64_t address, const Cursor& at) {
  return (Words)_mm256_broadcastsi128_si256((__m128i)read<Halves, uint16_t>(address, at));
}

MMOPT_INLINE Words shuffled(Words bytes, Words selectors) {
  return (Words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)selectors);
}

MMOPT_INLINE Words high16(Raw raw) { return shuffled(raw, lane_numbers() * 0x2020000 + 0x1008080); }
MMOPT_INLINE Words low16(Raw raw) { return shuffled(raw, lane_numbers() * 0x202 + 0x80800100); }
#else
MMOPT_INLINE Raw fetch16(int64_t address, const Cursor& at) {
  return __builtin_convertvector(read<Halves, uint16_t>(address, at), Words);
}

MMOPT_INLINE Words high16(Raw raw) { return raw << 16; }
MMOPT_INLINE Words low16(Raw raw) { return raw; }
#endif

MMOPT_INLINE Raw fetch8(int64_t address, const Cursor& at) {
  const Bytes bytes = read<Bytes, uint8_t>(address, at);
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes));
#else
  return __builtin_convertvector(bytes, Words);
#endif
}

MMOPT_INLINE Words low8(Raw raw) { return raw; }

// The hardware's prefetcher gives up at each page, and in a bucket starts anew for every member.
MMOPT_INLINE void prefetch_line(int64_t address) {
  __builtin_prefetch(global<const char>(address));
}

MMOPT_INLINE void store32(int64_t address, const Cursor& at, Words bits) {
  write<uint32_t>(address, at, bits);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// One shuffle gathers the bytes within each half of the register, and another joins the halves.
template <int kShift>
MMOPT_INLINE Halves to_halves(Words bits) {
  const Words selectors = lane_numbers() % 2 * 0x8080808 + 0x5040100 + kShift / 8 * 0x1010101;
  const __m256i joined = _mm256_permute4x64_epi64((__m256i)shuffled(bits, selectors), 0b1000);
  return (Halves)_mm256_castsi256_si128(joined);
}

MMOPT_INLINE Bytes to_bytes(Words bits) {
  const __m256i gathered = (__m256i)shuffled(bits, words(0xC080400));
  const __m256i joined = _mm256_permutevar8x32_epi32(gathered, (__m256i)Words{0, 4});
  return (Bytes)_mm_cvtsi128_si64(_mm256_castsi256_si128(joined));
}
#else
template <int kShift>
MMOPT_INLINE Halves to_halves(Words bits) {
  return __builtin_convertvector(bits >> kShift, Halves);
}

MMOPT_INLINE Bytes to_bytes(Words bits) { return __builtin_convertvector(bits, Bytes); }
#endif

MMOPT_INLINE void store_high16(int64_t address, const Cursor& at, Words bits) {
#if defined(__AVX512F__)
  const Words odd_halves = lane_numbers() * 0x40004 + 0x30001;
  const __m512i high = _mm512_permutexvar_epi16((__m512i)odd_halves, (__m512i)bits);
  write<uint16_t>(address, at, _mm512_castsi512_si256(high));
#else
  write<uint16_t>(address, at, to_halves<16>(bits));
#endif
}

MMOPT_INLINE void store_low16(int64_t address, const Cursor& at, Words bits) {
  write<uint16_t>(address, at, to_halves<0>(bits));
}

MMOPT_INLINE void store8(int64_t address, const Cursor& at, Words codes) {
  write<uint8_t>(address, at, to_bytes(codes));
}

}  // namespace mmopt::MMOPT_TARGET
