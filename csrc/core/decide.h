// Runs the policy of mmopt/rules/policy.py for one model.
#pragma once

#include "core/operand.h"
#include "policy.h"

namespace mmopt::MMOPT_TARGET {

MMOPT_INLINE policy::Inputs policy_inputs(const Launch& launch, int64_t model) {
  return {*global<const Header>(launch.header),
          global<const ModelArgs>(launch.model_args)[model],
          global<const ModelRow>(launch.models)[model],
          number_at(launch, Scaling::kGradScale),
          number_at(launch, Scaling::kFoundInf),
          launch.sums ? global<const double>(launch.sums)[model] : 0};
}

MMOPT_INLINE void add_policy_terms(const Launch& launch, int64_t model, double* totals) {
  double terms[policy::kTotals];
  policy::terms(policy_inputs(launch, model), terms);
  MMOPT_UNROLL
  for (int i = 0; i < policy::kTotals; ++i) totals[i] += terms[i];
}

// The status lies in host memory, so it is written only when it changes.
MMOPT_INLINE void decide(const Launch& launch, int64_t model) {
  const policy::Inputs inputs = policy_inputs(launch, model);
  ModelRow& row = global<ModelRow>(launch.models)[model];
  policy::decide(inputs, global<const double>(launch.totals), row);
  Status& status = *global<Status>(launch.status);
  if (row.faults != inputs.model.faults) {
    reinterpret_cast<double*>(&status + 1)[model] = row.faults;
    status.faults = 1;
  }
  if (model == 0 && row.consecutive_skips != inputs.model.consecutive_skips) {
    status.consecutive_skips = row.consecutive_skips;
  }
  if (model == 0 && row.out_of_step) status.out_of_step = 1;
}

}  // namespace mmopt::MMOPT_TARGET
