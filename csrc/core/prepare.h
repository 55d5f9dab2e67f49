// The per-tensor stage: advances the count, works out the rule's coefficients, and writes the task
// that the element kernels read. All in double, since 1 - beta2^t has few good digits in float.
#pragma once

#include "core/operand.h"
#include "core/rounding.h"

namespace mmopt::MMOPT_TARGET {

// As TaskRow describes it. `words` has each slot's operand, then that of each slot's ranges.
template <class Rule>
struct alignas(16) Task {
  int64_t words[sizeof(TaskRow) / 8 + 2 * Rule::kSlots];
  Factors factors;
  float coefs[(Rule::kCoefs + 3) / 4 * 4];

  MMOPT_INLINE TaskRow& row() { return *reinterpret_cast<TaskRow*>(words); }
  MMOPT_INLINE const TaskRow& row() const { return *reinterpret_cast<const TaskRow*>(words); }
  static constexpr int kFirstSlot = sizeof(TaskRow) / 8, kFirstRanges = kFirstSlot + Rule::kSlots;
};

// The sign and top mantissa bits of an element: no loss scale or gradient format changes those.
MMOPT_INLINE uint32_t sampled_bits(int64_t operand, int64_t element) {
  const int format = format_of(operand);
  const int64_t index = format == Format::kFloat32 ? 2 * element + 1 : element;
  const uint32_t half = global<const uint16_t>(address_of(operand))[index];
  return (half >> 8 & 0x80) | (half >> (format == Format::kFloat16 ? 3 : 0) & 0x7F);
}

// A key from the count alone would repeat in each new optimizer, and the same few weights would
// take all the rounding. Replicas and resumed runs see the same sample.
MMOPT_INLINE uint32_t noise_key(const TensorRow& row, uint32_t counter) {
  const uint32_t key = scramble(counter, uint32_t(row.seed));
  const uint64_t reach = row.numel < 0x7FFFFFFF ? row.numel : 0x7FFFFFFF;
  uint32_t sample = 0;
  MMOPT_UNROLL
  for (uint32_t i = 0; i < kSamples; ++i) {
    const int64_t element = uint32_t(key + i * Noise::kStride) * reach >> 32;
    const uint32_t grad = row.grad < 0 ? 0 : sampled_bits(row.grad, element);
    sample += (sampled_bits(row.param, element) << 8 | grad) * (scramble(i, Noise::kSync) | 1);
  }
  return scramble(sample, key);
}

// A CPU thread takes many tensors in turn, and most have the coefficients of the one before.
template <class Rule>
struct Coefficients {
  static constexpr int kInputs = 3 + Rule::kOptions;  // lr, step, norm, options
  static constexpr bool kRepeat = Rule::kSums == 0 && Rule::kScalars == 0;
  double inputs[kInputs] = {0, -1};
  ArrayOf<float, Rule::kCoefs> values;

  MMOPT_INLINE void work_out(const double* given, const double* sums, double* scalars) {
    bool same = kRepeat;
    MMOPT_UNROLL
    for (int i = 0; i < kInputs; ++i) same &= inputs[i] == given[i], inputs[i] = given[i];
    if (!same) Rule::prepare(given[0], given[1], given[2], given + 3, sums, scalars, values);
  }
};

// A rule with sums is prepared twice: before they are taken, for the coefficients that they need,
// and after, with `commit`. Only that call changes the optimizer's state.
template <class Rule>
MMOPT_INLINE void prepare_member(const Launch& launch, int64_t index, bool commit,
                                 Coefficients<Rule>& coefs) {
  const MemberRow& member = global<const MemberRow>(launch.members)[index];
  const TensorRow& row = row_at(launch, member.row);
  Task<Rule>& task = global<Task<Rule>>(launch.tasks)[index];
  const ModelRow& model = global<const ModelRow>(launch.models)[row.model];
  if (row.grad == NoGrad::kIdle || !model.active) {
    task.row() = TaskRow{0, 0, row.numel};
    return;
  }
  const int roles = int(launch.roles);
  const int64_t* state = reinterpret_cast<const int64_t*>(&row) + launch.state_column;
  const double lr = number_at(launch, row.options + Rates::kLr) *
                    number_at(launch, row.options + Rates::kLrFactor) * model.rate;
  // An earlier stage has measured this gradient, and left a negative factor if it is not finite.
  const bool clips = roles & Role::kClipsSpikes && row.grad >= 0 && row.spike_factor;
  const double spike_factor = clips ? load_number(row.spike_factor) : 1;
  const bool has_grad = row.grad >= 0 && spike_factor >= 0, trainable = row.grad != NoGrad::kFrozen;
  const bool steps = Rule::kDoesAnything && (Rule::kReadsGrad ? has_grad : trainable) &&
                     reinterpret_cast<const double*>(&model)[launch.gate];
  const bool averages = roles & Role::kAverages && row.average_weight;

  // A stage that follows another only reads the count, for its noise.
  const int64_t count = steps && roles & (Role::kCounts | Role::kFromBuffer) ? row.count : 0;
  const double step = load_number(count) + 1;
  if (steps) {
    double inputs[3 + Rule::kOptions] = {lr, step, Rule::kReadsNorm ? model.clipped_norm : 0};
    MMOPT_UNROLL
    for (int i = 0; i < Rule::kOptions; ++i) {
      inputs[3 + i] = number_at(launch, row.options + launch.option_offset + i);
    }
    const int64_t* operands = state + 2 * Rule::kSlots;
    ArrayOf<double, Rule::kScalars> scalars;
    for (int i = 0; i < Rule::kScalars; ++i) {
      scalars[i] = roles & (Role::kCounts | Role::kFindsSpikes) ? load_number(operands[i]) : 0;
    }
    coefs.work_out(inputs, global<const double>(launch.sums) + index * Rule::kSums, scalars);
    MMOPT_UNROLL
    for (int i = 0; i < Rule::kCoefs; ++i) task.coefs[i] = coefs.values[i];
    if (commit) {
      if (roles & Role::kCounts) store_number(count, step);
      for (int i = 0; i < Rule::kScalars; ++i) store_number(operands[i], scalars[i]);
      if (Rule::kScalars && roles & Role::kFindsSpikes && scalars[0] < 0) {
        global<Status>(launch.status)->skipped_tensor = 1;
      }
    }
  }

  double average_weight = 1;
  if (averages) {
    const double decay = number_at(launch, row.options + Rates::kEmaDecay);
    const double old = load_number(row.average_weight);
    average_weight += decay * old;
    // Its bits seed the average's rounding, since not every tensor has a count to resume from. So
    // it must never stand still.
    const double nudge = average_weight == old ? 1 - 0x1p-30 : 1;
    if (commit) store_number(row.average_weight, average_weight * nudge);
  }

  const bool buffered = roles & Role::kFromBuffer;
  const int64_t grad = buffered ? member.buffer : has_grad ? row.grad : 0;
  const int64_t out = !Rule::kStoresGrad ? 0 : roles & Role::kToBuffer ? member.buffer : grad;
  int64_t addresses = row.param | grad | out | row.master | row.average;
  MMOPT_UNROLL
  for (int i = 0; i < Rule::kSlots; ++i) {
    addresses |= task.words[task.kFirstSlot + i] = state[2 * i];
    task.words[task.kFirstRanges + i] = state[2 * i + 1];
  }
  const double scale = buffered ? 1 : model.scale * spike_factor;
  const bool prescaled = scale < kPrescale && scale > 0;
  const int64_t flags =
      TensorFlags::kPresent | steps * TensorFlags::kSteps |
      (trainable && (lr != 0 || roles & Role::kAnyRate)) * TensorFlags::kWritable |
      (has_grad && model.gives) * TensorFlags::kGives | averages * TensorFlags::kAverages |
      (row.noise == 1) * TensorFlags::kStochastic | (addresses % 16 == 0) * TensorFlags::kAligned |
      prescaled * TensorFlags::kPrescaled;
  uint32_t key = 0;
  if (row.noise && row.numel && (Rule::kSlots || !Rule::kStoresGrad)) {
    const double salt = global<const Header>(launch.header)->salt + model.update;
    const uint32_t counter = count ? int64_t(step) : Noise::kSalted + int64_t(salt);
    key = noise_key(row, counter) + uint32_t(launch.salt) * Noise::kStride;
  }
  uint64_t seed;
  memcpy(&seed, &average_weight, sizeof(seed));
  const int64_t keys = uint64_t(scramble(uint32_t(seed), Noise::kSync)) << 32 | key;
  task.row() = TaskRow{row.param, grad, row.numel, flags, keys, row.master, row.average, out};
  task.factors = {float(prescaled ? scale / kPrescale : scale),
                  float(global<const ModelArgs>(launch.model_args)[row.model].weight),
                  float(model.share), averages ? float(1 / average_weight) : 0};
}

}  // namespace mmopt::MMOPT_TARGET
