#include "runtime/strides.h"

#include <ATen/TensorUtils.h>

namespace plait {

at::Tensor restrided(at::Tensor tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  // The sizes may be the tensor's own.
  const at::DimVector new_sizes(sizes.begin(), sizes.end());
  const at::DimVector new_strides(strides.begin(), strides.end());
  if (tensor.use_count() > 1) {
    tensor = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
                                                      tensor.key_set(), tensor.dtype());
  } else {
    static_cast<void>(at::Tensor(tensor));  // orders this after the reads of whoever let go last (see `is_own`)
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(new_sizes, new_strides, offset);
  return tensor;
}

at::Tensor reshaped(at::Tensor tensor, c10::IntArrayRef sizes) {
  const auto strides =
      at::detail::computeStride(tensor.sizes(), tensor.strides(), at::DimVector(sizes.begin(), sizes.end()));
  if (!strides) return tensor.reshape(sizes);
  const int64_t offset = tensor.storage_offset();
  return restrided(std::move(tensor), sizes, *strides, offset);
}

}  // namespace plait
