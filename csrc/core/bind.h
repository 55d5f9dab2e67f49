// The Python face of a kernel module, the same for the CPU and for CUDA.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "core/kernels.h"

namespace mmopt {

namespace py = pybind11;

// A rule's kernels, bound to their arguments. Each method is one launch.
struct Launcher {
  RuleKernels rule;
  Launch launch;
};

// `fields` has the columns of Launch, in order.
inline Launch read_launch(const py::dict& fields) {
  std::vector<int64_t> values;
  for (const auto field : fields) values.push_back(field.second.cast<int64_t>());
  if (values.size() * sizeof(int64_t) != sizeof(Launch)) throw py::value_error("not a Launch");
  Launch launch;
  std::memcpy(&launch, values.data(), sizeof(launch));
  return launch;
}

// `rules` ends with an entry that has no digest.
inline void bind_kernels(py::module_& module, const CommonKernels common,
                         const RuleKernels* rules) {
  std::map<std::string, RuleKernels> by_digest;
  py::set digests;
  for (; rules->digest; ++rules) {
    by_digest[rules->digest] = *rules;
    digests.add(rules->digest);
  }
  module.attr("digests") = digests;

  using Self = const Launcher&;
  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Launcher>(module, "Launcher", py::module_local())
      .def(py::init([by_digest](const std::string& digest, const py::dict& fields) {
        return Launcher{by_digest.at(digest), read_launch(fields)};
      }))
      .def(
          "sumsq", [=](Self s, Queue q) { common.sumsq(s.launch, q); }, no_gil)
      .def("decide", [=](Self s, int phases, Queue q) { common.decide(s.launch, phases, q); })
      .def("add_partials", [=](Self s, Queue q) { common.add_partials(s.launch, q); })
      .def(
          "pool", [=](Self s, bool weights, Queue q) { common.pool(s.launch, weights, q); }, no_gil)
      .def("prepare", [](Self s, bool commit, Queue q) { s.rule.prepare(s.launch, commit, q); })
      .def(
          "measure", [](Self s, Queue q) { s.rule.measure(s.launch, q); }, no_gil)
      .def("update", [](Self s, Queue q) { s.rule.update(s.launch, q); }, no_gil);
}

}  // namespace mmopt
