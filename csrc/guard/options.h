// Reads plain numbers from an option set. mmopt/plan/options.py does all else, and raises.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "guard/tensors.h"
#include "layout.h"

namespace mmopt {

class OptionReader {
 public:
  explicit OptionReader(py::handle reader)
      : module_(py::module_::import("mmopt.plan.options")),
        switches_(reader.attr("switches").cast<std::vector<py::object>>()) {
    for (const py::handle spec : reader.attr("numbers")) {
      const py::object option = spec.attr("option"), bounds = spec.attr("bounds");
      numbers_.push_back({borrowed(spec), option.attr("key"), option.attr("item").cast<int>(),
                          option.attr("missing").cast<std::optional<double>>(),
                          option.attr("choice").is_none(), bounds.attr("integer").cast<bool>(),
                          bounds.attr("low").cast<double>(), bounds.attr("high").cast<double>(),
                          bounds.attr("excludes").cast<std::vector<double>>()});
    }
  }

  // A number counts by whether it is zero, so that a scheduled momentum keeps the plan.
  void add_switches(py::handle options, Fingerprint& print) const {
    for (const py::object& key : switches_) {
      PyObject* value = PyDict_GetItem(options.ptr(), key.ptr());
      if (!value || value == Py_None) {
        print.add(-1);
      } else if (PyFloat_Check(value) || PyLong_Check(value)) {
        print.add(PyObject_IsTrue(value));
      } else if (PyUnicode_Check(value)) {
        print.add(py::hash(value));
      } else if (PyTuple_Check(value) || PyList_Check(value)) {
        print.add(2 + PySequence_Fast_GET_SIZE(value));
      } else {
        print.add(module_.attr("switch_value")(py::handle(value)).cast<int64_t>());
      }
    }
  }

  // Fills `numbers` from `first` on, and returns where it ends.
  int64_t read(py::handle options, Number* numbers, int64_t first, py::list& on_device) const {
    for (const NumberSpec& spec : numbers_) {
      std::optional<double> value = read_plain(options, spec);
      if (!value) {
        const py::object result = module_.attr("read_number")(options, spec.original);
        const bool is_number = PyFloat_Check(result.ptr());
        if (!is_number) on_device.append(py::make_tuple(first, result));
        value = is_number ? PyFloat_AS_DOUBLE(result.ptr()) : 1;  // It may be a rate, and not 0.
      }
      numbers[first++] = {*value, 0};
    }
    return first;
  }

 private:
  struct NumberSpec {
    py::object original, key;
    int item;
    std::optional<double> missing;
    bool is_number, integer;
    double low, high;
    std::vector<double> excludes;

    bool allows(double x) const {
      return low <= x && x <= high && !std::count(excludes.begin(), excludes.end(), x) &&
             (!integer || x == std::floor(x));
    }
  };

  static std::optional<double> read_plain(py::handle options, const NumberSpec& spec) {
    if (spec.key.is_none()) return spec.missing;
    if (!spec.is_number) return {};
    PyObject* value = PyDict_GetItem(options.ptr(), spec.key.ptr());
    if (!value || value == Py_None) return spec.missing;
    if (spec.item >= 0) {
      if (!PyTuple_Check(value) && !PyList_Check(value)) return {};
      if (spec.item >= PySequence_Fast_GET_SIZE(value)) return spec.missing;
      value = PySequence_Fast_GET_ITEM(value, spec.item);
    }
    if (!PyFloat_Check(value) && !PyLong_Check(value)) return {};
    const double number = PyBool_Check(value) ? value == Py_True : PyFloat_AsDouble(value);
    if (number == -1 && PyErr_Occurred()) throw py::error_already_set();
    return spec.allows(number) ? std::optional(number) : std::nullopt;
  }

  const py::object module_;
  const std::vector<py::object> switches_;
  std::vector<NumberSpec> numbers_;
};

}  // namespace mmopt
