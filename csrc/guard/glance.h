// Tells whether a tensor is as it was, from the words of torch's own records. mmopt/plan/records.py
// finds and tests them. What the words mean is never assumed: any change sends the guard to torch.
#pragma once

#include "guard/tensors.h"

namespace mmopt {

class Glancer {
 public:
  // `form` covers shape, strides, offset, dtype, device and the storage's size; 0 if unknown.
  struct Glance {
    int64_t form, data;
  };

  explicit Glancer(py::handle module) {
    const py::object records = module.attr("find")();
    if (records.is_none()) return;
    const auto index = [&](const char* name) { return records.attr(name).cast<int>(); };
    tensor_ = index("tensor"), storage_ = index("storage"), sizes_ = index("sizes");
    data_ = index("data"), nbytes_ = index("nbytes");
    if (module.attr("INLINE_AXES").cast<int>() != kAxes) sizes_ = 0;
  }

  // Of an instance of Tensor.
  Glance at(py::handle tensor, TensorReader& reader) const {
    if (!sizes_) return {};
    const int64_t* record = follow(tensor.ptr(), tensor_);
    const int64_t *storage = follow(record, storage_), *sizes = record + sizes_;
    const uint64_t axes = sizes[-1];
    if (!storage || axes > kAxes) return {};
    reader.pass(tensor.ptr(), sizes, storage);
    Fingerprint print{axes + 8 * uint64_t(storage[nbytes_])}, rest;
    for (uint64_t axis = 0; axis < axes; ++axis)
      print.add(sizes[axis]), rest.add(sizes[kAxes + axis]);
    const int64_t* tail = sizes + 2 * kAxes;
    print.add(tail[0]), rest.add(tail[1]), print.add(tail[2]), rest.add(tail[3]);
    print.add(rest.value);
    return {print.nonzero(), storage[data_]};
  }

  bool works() const { return sizes_; }

  // Adds just where an instance of Tensor lies: its storage's address, and the word of its offset.
  void add_place(py::handle tensor, Fingerprint& print) const {
    const int64_t* record = follow(tensor.ptr(), tensor_);
    const int64_t* storage = follow(record, storage_);
    print.add(storage ? storage[data_] : -1), print.add(record[sizes_ + 2 * kAxes]);
  }

 private:
  static constexpr int kAxes = 5;

  static const int64_t* follow(const void* record, int index) {
    return static_cast<const int64_t* const*>(record)[index];
  }

  int tensor_ = 0, storage_ = 0, sizes_ = 0, data_ = 0, nbytes_ = 0;
};

}  // namespace mmopt
