// mmopt._cuda. It links the CUDA runtime statically, so it imports where there is no driver.
#include "core/bind.h"
#include "rule_list.h"

namespace mmopt::gpu {
extern const CommonKernels kCommon;
void probe(int64_t device, Queue stream);
#define MMOPT_DECLARE(name) RuleKernels name##_kernels();
MMOPT_FOR_EACH_RULE(MMOPT_DECLARE)
}  // namespace mmopt::gpu

PYBIND11_MODULE(_cuda, module) {
#define MMOPT_KERNELS(name) mmopt::gpu::name##_kernels(),
  const mmopt::RuleKernels rules[] = {MMOPT_FOR_EACH_RULE(MMOPT_KERNELS){}};
  mmopt::bind_kernels(module, mmopt::gpu::kCommon, rules);
  module.attr("built_for") = MMOPT_BUILT_FOR;
  module.attr("toolkit") = MMOPT_TOOLKIT;
  module.def("probe", &mmopt::gpu::probe);
}
