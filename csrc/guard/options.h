// Reads the options of parameter groups.
#pragma once

#include <pybind11/stl.h>

#include <cmath>
#include <optional>
#include <vector>

#include "guard/tensors.h"
#include "layout.h"

namespace mmopt {

class OptionReader {
 public:
  OptionReader(py::handle module, py::handle options, py::handle switches)
      : read_option_(module.attr("read_option")),
        switch_print_(module.attr("switch_print")),
        switches_(switches.cast<std::vector<py::object>>()) {
    for (const py::handle option : options) {
      options_.push_back(
          {borrowed(option), option.attr("key"), option.attr("item").cast<Py_ssize_t>(),
           option.attr("missing").cast<std::optional<double>>(), option.attr("choice").is_none()});
    }
  }

  // A number counts by whether it is zero, so that a scheduled momentum keeps the plan.
  void add_switches(py::handle group, Fingerprint& print) const {
    for (const py::object& key : switches_) {
      PyObject* value = PyDict_GetItem(group.ptr(), key.ptr());
      if (!value || value == Py_None) {
        print.add(-1);
      } else if (PyFloat_Check(value) || PyLong_Check(value)) {
        print.add(PyObject_IsTrue(value));
      } else if (PyUnicode_Check(value)) {
        print.add(py::hash(value));
      } else if (PyTuple_Check(value) || PyList_Check(value)) {
        print.add(2 + PySequence_Fast_GET_SIZE(value));
      } else if (!Py_TYPE(value)->tp_as_number) {
        print.add(reinterpret_cast<int64_t>(value));  // a dtype
      } else {
        print.add(switch_print_(py::handle(value)).cast<int64_t>());
      }
    }
  }

  // Fills `numbers` from `first` on, and returns where it ends.
  int64_t read(py::handle group, Number* numbers, int64_t first, py::list& on_device) const {
    for (const Option& option : options_) {
      std::optional<double> value = read_plain(group, option);
      if (!value) {
        const py::object result = read_option_(group, option.spec);
        const bool is_number = PyFloat_Check(result.ptr());
        if (!is_number) on_device.append(py::make_tuple(first, result));
        value = is_number ? PyFloat_AS_DOUBLE(result.ptr()) : 1;  // a rate that may not be 0
      }
      numbers[first++] = {*value, 0};
    }
    return first;
  }

 private:
  struct Option {
    py::object spec, key;
    Py_ssize_t item;
    std::optional<double> missing;
    bool is_number;
  };

  // All else, errors included, is left to Python.
  static std::optional<double> read_plain(py::handle group, const Option& option) {
    if (option.key.is_none()) return option.missing;
    if (!option.is_number) return {};
    PyObject* value = PyDict_GetItem(group.ptr(), option.key.ptr());
    if (!value || value == Py_None) return option.missing;
    if (option.item >= 0) {
      if (!PyTuple_Check(value) && !PyList_Check(value)) return {};
      if (option.item >= PySequence_Fast_GET_SIZE(value)) return option.missing;
      value = PySequence_Fast_GET_ITEM(value, option.item);
    }
    if (PyBool_Check(value)) return value == Py_True;
    if (PyLong_Check(value)) return py::handle(value).cast<double>();
    if (!PyFloat_Check(value) || std::isnan(PyFloat_AS_DOUBLE(value))) return {};
    return PyFloat_AS_DOUBLE(value);
  }

  const py::object read_option_, switch_print_;
  const std::vector<py::object> switches_;
  std::vector<Option> options_;
};

}  // namespace mmopt
