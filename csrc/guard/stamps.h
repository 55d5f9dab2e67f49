// What a Stack asks about all its members at every step. mmopt/stack/stamps.py holds the
// same in Python. Nothing here touches a reference count, which is most of what Python would cost.
#pragma once

#include "guard/tensors.h"

namespace mmopt {

inline int add_identity(PyObject* object, void* print) {
  static_cast<Fingerprint*>(print)->add(reinterpret_cast<int64_t>(object));
  return 0;
}

inline void add_contents(PyObject* container, Fingerprint& print) {
  print.add(0);
  // From Python 3.13, traversing an object's __dict__ can leave the values to that object.
  if (PY_VERSION_HEX >= 0x030D0000 && PyDict_CheckExact(container)) {
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(container, &at, nullptr, &value);) {
      add_identity(value, &print);
    }
  } else if (PyObject_IS_GC(container)) {
    Py_TYPE(container)->tp_traverse(container, add_identity, &print);
  }
}

inline int64_t stamp_contents(const py::tuple& containers) {
  Fingerprint print;
  for (const py::handle container : containers) add_contents(container.ptr(), print);
  return print.nonzero();
}

inline int64_t stamp_addresses(const py::tuple& tensors) {
  static const dlpack::ExchangeApi* api =
      py::capsule(py::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__"));
  Fingerprint print;
  for (const py::handle tensor : tensors) {
    dlpack::Tensor layout;
    const bool is_plain = api->describe(tensor.ptr(), &layout) == 0;
    if (!is_plain) PyErr_Clear();
    print.add(is_plain ? layout.address() : -1);
  }
  return print.nonzero();
}

inline void bind_stamps(py::module_& module) {
  module.def("stamp_contents", stamp_contents);
  module.def("stamp_addresses", stamp_addresses);
}

}  // namespace mmopt
