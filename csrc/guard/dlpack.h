// The part of the DLPack 1.x ABI through which torch describes a tensor to C, declared here so that
// the build needs no torch.
#pragma once

#include <cstdint>

namespace mmopt::dlpack {

constexpr uint8_t kFloat = 2, kBfloat = 4;

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;  // borrowed from the tensor
  uint64_t byte_offset;

  int64_t address() const { return reinterpret_cast<int64_t>(data) + int64_t(byte_offset); }

  int dtype() const { return code << 8 | bits; }
  int64_t device() const { return int64_t(device_type) << 16 | uint16_t(device_id); }

  int64_t numel() const {
    int64_t count = 1;
    for (int axis = 0; axis < ndim; ++axis) count *= shape[axis];
    return count;
  }

  // How many elements of its storage lie between its first and its last, with both.
  int64_t reach() const {
    int64_t count = 1;
    for (int axis = 0; axis < ndim; ++axis) count += (shape[axis] - 1) * strides[axis];
    return count;
  }

  Tensor row(int64_t index) const {
    Tensor view = *this;
    view.byte_offset += index * strides[0] * bits / 8;
    --view.ndim, ++view.shape, ++view.strides;
    return view;
  }

  // With `same_order`, equal indices must have equal offsets too.
  bool is_like(const Tensor& other, bool same_order) const {
    if (ndim != other.ndim || device() != other.device()) return false;
    bool same_shape = true, same_strides = true;
    for (int axis = 0; axis < ndim; ++axis) {
      same_shape &= shape[axis] == other.shape[axis];
      same_strides &= shape[axis] == 1 || strides[axis] == other.strides[axis];
    }
    return same_shape && (same_strides || !same_order || numel() == 0);
  }
};

struct ExchangeApi {
  uint32_t major, minor;
  const void *previous, *allocate, *export_owned, *import_owned;
  int (*describe)(void* object, Tensor* out);  // 0, or -1 with a Python error set
};

}  // namespace mmopt::dlpack
