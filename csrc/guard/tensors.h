// Reads torch's tensors through DLPack and their public methods, without linking torch.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>

#include "guard/dlpack.h"
#include "guard/trail.h"

namespace mmopt {

namespace py = pybind11;

inline py::object owned(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline py::object borrowed(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

inline py::object interned(const char* name) { return owned(PyUnicode_InternFromString(name)); }

inline py::object attribute(py::handle object, py::handle name) {
  return owned(PyObject_GetAttr(object.ptr(), name.ptr()));
}

// A running hash. Each step is a bijection, so one changed word always changes it.
struct Fingerprint {
  uint64_t value = 0x243F6A8885A308D3;

  void add(int64_t word) {
    value = (value ^ uint64_t(word)) * 0x9E3779B97F4A7C15;
    value ^= value >> 32;
  }

  int64_t nonzero() const { return value ? int64_t(value) : 1; }
};

class TensorReader {
 public:
  TensorReader()
      : module_(py::module_::import("mmopt.plan.tensors")),
        tensor_type_(module_.attr("Tensor")),
        parameter_type_(module_.attr("Parameter")),
        sharded_type_(module_.attr("sharded_type")()),
        local_shard_(module_.attr("local_shard")),
        grad_(tensor_type_.attr("grad")),
        is_neg_(tensor_type_.attr("is_neg")),
        storage_offset_(tensor_type_.attr("storage_offset")),
        storage_(tensor_type_.attr("untyped_storage")),
        nbytes_(module_.attr("torch").attr("UntypedStorage").attr("nbytes")),
        api_(py::capsule(tensor_type_.attr("__dlpack_c_exchange_api__"))) {
    if (api_->major != 1) throw std::runtime_error("this build needs DLPack 1.x from torch");
  }

  void rewind() { trail_.rewind(); }

  bool is_sharded(py::handle tensor) const { return type_of(tensor).is(sharded_type_); }

  py::object local_of(py::handle tensor) const {
    return is_sharded(tensor) ? owned(PyObject_CallOneArg(local_shard_.ptr(), tensor.ptr()))
                              : borrowed(tensor);
  }

  bool placed_alike(py::handle a, py::handle b) const {
    if (is_sharded(a) != is_sharded(b)) return false;
    return !is_sharded(a) || attribute(a, placements_).equal(attribute(b, placements_));
  }

  // Takes a local tensor. Returns false for whatever has no plain memory: sparse and meta tensors,
  // subclasses that override operators, and other objects.
  bool describe(py::handle tensor, dlpack::Tensor& out) {
    if (!is_exact(tensor) && !is_plain_subclass(type_of(tensor))) return false;
    if (api_->describe(tensor.ptr(), &out) != 0) {
      PyErr_Clear();
      return false;
    }
    trail_.pass(tensor.ptr(), out.shape);
    return true;
  }

  py::object grad_of(py::handle tensor) const {
    if (!is_exact(tensor)) return attribute(tensor, grad_name_);
    return owned(Py_TYPE(grad_.ptr())->tp_descr_get(grad_.ptr(), tensor.ptr(), nullptr));
  }

  bool requires_grad(py::handle tensor) const {
    return attribute(tensor, requires_grad_).ptr() == Py_True;
  }

  // DLPack tells neither of a lazy negation, nor of a storage that was shrunk under its tensor.
  bool is_addressable(py::handle tensor, const dlpack::Tensor& view) const {
    if (call(is_neg_, tensor).ptr() == Py_True) return false;
    if (view.numel() == 0) return true;
    const int64_t end = PyLong_AsLongLong(call(storage_offset_, tensor).ptr()) + view.reach();
    const int64_t bytes = PyLong_AsLongLong(call(nbytes_, call(storage_, tensor)).ptr());
    return view.address() && end * view.bits / 8 <= bytes;
  }

 private:
  static py::handle type_of(py::handle object) { return py::type::handle_of(object); }

  static py::object call(py::handle method, py::handle tensor) {
    return owned(PyObject_CallOneArg(method.ptr(), tensor.ptr()));
  }

  bool is_exact(py::handle tensor) const {
    return type_of(tensor).is(tensor_type_) || type_of(tensor).is(parameter_type_);
  }

  bool is_plain_subclass(py::handle type) {
    if (!type.is(plain_subclass_) && module_.attr("is_plain_type")(type).ptr() == Py_True) {
      plain_subclass_ = borrowed(type);
    }
    return type.is(plain_subclass_);
  }

  const py::object module_, tensor_type_, parameter_type_, sharded_type_, local_shard_;
  const py::object grad_, is_neg_, storage_offset_, storage_, nbytes_;
  const dlpack::ExchangeApi* const api_;
  py::object plain_subclass_;
  Trail trail_;
  const py::object grad_name_ = interned("grad"), requires_grad_ = interned("requires_grad"),
                   placements_ = interned("placements");
};

}  // namespace mmopt
