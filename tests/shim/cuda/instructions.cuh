#pragma once

#include <cmath>

namespace mmopt::gpu {

inline float rough_reciprocal(float x) { return 1 / x; }
inline float rough_root(float x) { return std::sqrt(x); }

}  // namespace mmopt::gpu
