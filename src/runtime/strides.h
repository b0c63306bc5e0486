// Views and copies that go round the dispatcher. A small step has hundreds of them, and ATen's way takes
// microseconds for each.
#pragma once

#include <ATen/core/Tensor.h>

namespace plait {

// `as_strided`, without its checks. It reuses the tensor's own object if that is handed over.
at::Tensor restrided(at::Tensor tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset);

at::Tensor reshaped(at::Tensor tensor, c10::IntArrayRef sizes);

// Some of a tensor's elements.
struct Window {
  const at::Tensor* base;
  at::DimVector sizes;
  at::DimVector strides;
  int64_t offset;

  static Window all_of(const at::Tensor& tensor) {
    return {&tensor, at::DimVector(tensor.sizes()), at::DimVector(tensor.strides()), tensor.storage_offset()};
  }
  at::Tensor tensor() const { return restrided(*base, sizes, strides, offset); }
};

}  // namespace plait
