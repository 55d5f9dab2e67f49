// Reads torch's tensors without linking torch, and as fast as Python's C API allows.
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
  // `torch` is the module mmopt.plan.tensors.
  explicit TensorReader(py::handle torch)
      : tensor_type_(torch.attr("Tensor")),
        parameter_type_(torch.attr("Parameter")),
        sharded_type_(torch.attr("sharded_type")()),
        is_plain_type_(torch.attr("is_plain_type")),
        is_usable_(torch.attr("is_usable")),
        grad_(tensor_type_.attr("grad")),
        is_neg_(tensor_type_.attr("is_neg")),
        storage_offset_(tensor_type_.attr("storage_offset")),
        storage_(tensor_type_.attr("untyped_storage")),
        nbytes_(py::module_::import("torch").attr("UntypedStorage").attr("nbytes")),
        api_(py::capsule(tensor_type_.attr("__dlpack_c_exchange_api__"))) {
    if (api_->major != 1) throw std::runtime_error("this build needs DLPack 1.x from torch");
  }

  void rewind() { trail_.rewind(); }

  void pass(const void* object, const void* body, const void* storage = nullptr) {
    trail_.pass(object, body, storage);
  }

  // Whether it is a tensor that overrides no operator.
  bool is_plain(py::handle tensor) {
    return is_exact(tensor) || is_plain_subclass(type_of(tensor));
  }

  bool is_exact(py::handle tensor) const {
    return type_of(tensor).is(tensor_type_) || type_of(tensor).is(parameter_type_);
  }

  bool is_sharded(py::handle tensor) const { return type_of(tensor).is(sharded_type_); }

  py::object local_of(py::handle tensor) const {
    return is_sharded(tensor) ? attribute(tensor, local_tensor_) : borrowed(tensor);
  }

  bool placed_alike(py::handle a, py::handle b) const {
    const auto placements = [&](py::handle t) {
      return attribute(attribute(t, spec_), placements_);
    };
    return is_sharded(a) == is_sharded(b) && (!is_sharded(a) || placements(a).equal(placements(b)));
  }

  // Of a local tensor. False for what has no plain memory: sparse and meta tensors, subclasses that
  // override operators, other objects.
  bool describe(py::handle tensor, dlpack::Tensor& out) {
    if (!is_plain(tensor)) return false;
    if (api_->describe(tensor.ptr(), &out) != 0) {
      PyErr_Clear();
      return false;
    }
    pass(tensor.ptr(), out.shape);  // the shape lies inside torch's record of the tensor
    return true;
  }

  py::object grad_of(py::handle tensor) const {
    if (!is_exact(tensor)) return attribute(tensor, grad_name_);
    return owned(Py_TYPE(grad_.ptr())->tp_descr_get(grad_.ptr(), tensor.ptr(), nullptr));
  }

  bool requires_grad(py::handle tensor) const {
    return attribute(tensor, requires_grad_).ptr() == Py_True;
  }

  // A negative view has the bytes of its opposite.
  bool is_negated(py::handle tensor) const { return call(is_neg_, tensor).ptr() == Py_True; }
  bool is_offset(py::handle tensor) const { return call(storage_offset_, tensor).cast<int64_t>(); }

  // False of any dense tensor whose storage has been shrunk under it.
  bool fits_its_storage(py::handle tensor, const dlpack::Tensor& view) const {
    const int64_t end = call(storage_offset_, tensor).cast<int64_t>() + view.numel();
    return end * view.bits / 8 <= call(nbytes_, call(storage_, tensor)).cast<int64_t>();
  }

  bool is_usable(py::handle tensor) const { return is_usable_(tensor).ptr() == Py_True; }

 private:
  static py::handle type_of(py::handle object) { return py::type::handle_of(object); }

  static py::object call(py::handle method, py::handle tensor) {
    return owned(PyObject_CallOneArg(method.ptr(), tensor.ptr()));
  }

  bool is_plain_subclass(py::handle type) {
    if (!type.is(plain_subclass_) && is_plain_type_(type).ptr() == Py_True) {
      plain_subclass_ = borrowed(type);
    }
    return type.is(plain_subclass_);
  }

  const py::object tensor_type_, parameter_type_, sharded_type_, is_plain_type_, is_usable_;
  const py::object grad_, is_neg_, storage_offset_, storage_, nbytes_;
  const dlpack::ExchangeApi* const api_;
  py::object plain_subclass_;
  Trail trail_;
  const py::object grad_name_ = interned("grad"), requires_grad_ = interned("requires_grad"),
                   local_tensor_ = interned("_local_tensor"), spec_ = interned("_spec"),
                   placements_ = interned("placements");
};

}  // namespace mmopt
