// mmopt._cpu: the guard, and the CPU kernels in the best instruction set that this machine has.
#include <cstdlib>
#include <vector>

#include "core/bind.h"
#include "guard/guard.h"
#include "guard/stamps.h"

namespace mmopt {

#define MMOPT_DECLARE(target)         \
  namespace target {                  \
  extern const CommonKernels kCommon; \
  extern const RuleKernels kRules[];  \
  }
MMOPT_DECLARE(baseline)
MMOPT_DECLARE(avx2)
MMOPT_DECLARE(avx512)

namespace {

struct Target {
  std::string name;
  CommonKernels common;
  const RuleKernels* rules;
};

Target choose_target() {
  std::vector<Target> usable = {{"baseline", baseline::kCommon, baseline::kRules}};
#ifdef MMOPT_X86
  if (__builtin_cpu_supports("avx2")) usable.push_back({"avx2", avx2::kCommon, avx2::kRules});
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    usable.push_back({"avx512", avx512::kCommon, avx512::kRules});
  }
#endif
  const char* highest = std::getenv("MMOPT_CPU_ISA");
  for (const Target& target : usable) {
    if (highest && target.name == highest) return target;
  }
  return usable.back();
}

}  // namespace
}  // namespace mmopt

PYBIND11_MODULE(_cpu, module) {
  const mmopt::Target target = mmopt::choose_target();
  module.attr("built_for") = target.name;
  mmopt::bind_kernels(module, target.common, target.rules);
  mmopt::bind_guard(module);
  mmopt::bind_stamps(module);
}
