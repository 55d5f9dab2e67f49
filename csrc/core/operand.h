// An address and a format in one word, and reading single numbers through one.
#pragma once

#include "core/kernels.h"
#include "core/math.h"

namespace mmopt::MMOPT_TARGET {

MMOPT_INLINE int64_t address_of(int64_t operand) {
  return operand & ((int64_t(1) << kFormatShift) - 1);
}

MMOPT_INLINE int format_of(int64_t operand) { return int(operand >> kFormatShift); }

// A count, a scalar or a tensor option: float32 or float64. An absent one is 0.
MMOPT_INLINE double load_number(int64_t operand) {
  if (!operand) return 0;
  if (format_of(operand) == Format::kFloat64) return *global<double>(address_of(operand));
  return *global<float>(operand);
}

MMOPT_INLINE void store_number(int64_t operand, double value) {
  if (!operand) return;
  if (format_of(operand) == Format::kFloat64) {
    *global<double>(address_of(operand)) = value;
  } else {
    *global<float>(operand) = float(value);
  }
}

MMOPT_INLINE double number_at(const Launch& launch, int64_t index) {
  const Number number = global<const Number>(launch.numbers)[index];
  return number.operand ? load_number(number.operand) : number.value;
}

MMOPT_INLINE const TensorRow& row_at(const Launch& launch, int64_t position) {
  return *global<const TensorRow>(launch.rows + 8 * position * launch.row_words);
}

}  // namespace mmopt::MMOPT_TARGET
