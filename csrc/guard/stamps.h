// What a Stack asks about all its members at every step. mmopt/population/stack/stamps.py holds the
// same in Python. Nothing here touches a reference count, which is most of what Python would cost.
#pragma once

#include "guard/tensors.h"

namespace mmopt {

inline int add_identity(PyObject* object, void* print) {
  static_cast<Fingerprint*>(print)->add(reinterpret_cast<int64_t>(object));
  return 0;
}

inline int64_t stamp_contents(const py::tuple& containers) {
  Fingerprint print;
  for (const py::handle container : containers) {
    PyObject* object = container.ptr();
    print.add(0);
    // From Python 3.13, traversing an object's __dict__ can leave the values to that object.
    if (PY_VERSION_HEX >= 0x030D0000 && PyDict_CheckExact(object)) {
      PyObject* value;
      for (Py_ssize_t at = 0; PyDict_Next(object, &at, nullptr, &value);)
        add_identity(value, &print);
    } else if (PyObject_IS_GC(object)) {
      Py_TYPE(object)->tp_traverse(object, add_identity, &print);
    }
  }
  return print.nonzero();
}

inline const py::object& tensor_attribute(const char* name) {
  return *new py::object(py::module_::import("torch").attr("Tensor").attr(name));  // kept for good
}

inline int64_t stamp_addresses(const py::tuple& tensors) {
  static const dlpack::ExchangeApi* api =
      py::capsule(tensor_attribute("__dlpack_c_exchange_api__"));
  Fingerprint print;
  for (const py::handle tensor : tensors) {
    dlpack::Tensor layout;
    const bool is_plain = api->describe(tensor.ptr(), &layout) == 0;
    if (!is_plain) PyErr_Clear();
    print.add(is_plain ? layout.address() : -1);
  }
  return print.nonzero();
}

inline bool any_own_grad(const py::tuple& tensors) {
  static PyObject* grad = tensor_attribute("grad").ptr();
  for (const py::handle tensor : tensors) {
    if (!owned(Py_TYPE(grad)->tp_descr_get(grad, tensor.ptr(), nullptr)).is_none()) return true;
  }
  return false;
}

inline void bind_stamps(py::module_& module) {
  module.def("stamp_contents", stamp_contents);
  module.def("stamp_addresses", stamp_addresses);
  module.def("any_own_grad", any_own_grad);
}

}  // namespace mmopt
