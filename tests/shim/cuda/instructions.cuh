#pragma once

#include <cmath>

namespace mmopt::gpu {

// As on a GPU, these take subnormals for 0.
inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? x * 0 : x; }

inline float rough_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float rough_root(float x) { return std::sqrt(flushed(x)); }
inline float rough_reciprocal_root(float x) { return 1 / std::sqrt(double(flushed(x))); }

inline void send_loads() {}

}  // namespace mmopt::gpu
