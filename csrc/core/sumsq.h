// The norm pass: one partial sum per chunk and no atomics, so that the norm has the same bits
// however chunks are dealt out.
#pragma once

#include "core/storage.h"

namespace mmopt::MMOPT_TARGET {

// The sum of (factor * gradient)^2 over [first, end). Every worker of the chunk gets it.
template <int kVariant>
MMOPT_INLINE double sum_of_squares(Array grad, int64_t first, int64_t end, float factor) {
  // kRuns stretches of the chunk are read side by side, to keep more loads in flight.
  constexpr int kRuns = 4;
  constexpr bool kAdjacent = kVariant != Variant::kFloat32;
  const auto squared = [&](const Raw& raw) {
    const Floats value = grad.decode(raw) * splat(factor);
    return value * value;
  };
  const int64_t run = (end - first) / (kRuns * kTile) * kTile;
  Sum sum;
  for (int64_t start = first; start < first + run; start += kTile) {
    const Walk walk(start, kTile, kTile, kAdjacent);
    for (int pack = 0; pack < walk.packs(); ++pack) {
      const Cursor at = walk.at(pack).full();
      Raw raw[kRuns];
      MMOPT_UNROLL
      for (int i = 0; i < kRuns; ++i) raw[i] = grad.stream(at.shifted(i * run));
      sum.add((squared(raw[0]) + squared(raw[1])) + (squared(raw[2]) + squared(raw[3])));
    }
  }
  for (int64_t start = first + kRuns * run; start < end; start += kTile) {
    const Walk walk(start, int(lesser(end - start, kTile)), kTile, kAdjacent);
    for (int pack = 0; pack < walk.packs(); ++pack) sum.add(squared(grad.stream(walk.at(pack))));
  }
  return sum.total();
}

// Squares are taken of unscaled values, and again of smaller ones if float32 overflows, so a finite
// gradient has a finite norm at any loss scale.
template <int kVariant>
MMOPT_INLINE void sumsq_chunk(const Launch& launch, int64_t chunk) {
  const TileRow place = global<const TileRow>(launch.tiles)[chunk];
  const TensorRow& row = row_at(launch, place.member);
  const int64_t first = int64_t(place.index) * kChunk, end = lesser(first + kChunk, row.numel);
  double result = 0;
  if (row.grad >= 0) {
    const Array grad = Array::of<Known<kVariant>::kWeights>(row.grad);
    const double scale = number_at(launch, Scaling::kGradScale);
    float factor = scale == 1 ? 1 : float(minimum(maximum(1 / scale, kPrescale), 1 / kPrescale));
    MMOPT_NO_UNROLL
    for (int attempt = 0; attempt < 2; ++attempt) {
      const double undo = factor * scale;
      result = sum_of_squares<kVariant>(grad, first, end, factor);
      if (undo != 1) result /= undo * undo;
      if (result != INFINITY) break;
      factor = factor < 0x1p-20f ? float(kPrescale) : factor * 0x1p-80f;
    }
  }
  if (is_first_worker()) global<double>(launch.partials)[chunk] = result;
}

}  // namespace mmopt::MMOPT_TARGET
