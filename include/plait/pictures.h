// Pictures of shardings: grids of tiles, each naming the devices that hold it.
#pragma once

#include <ATen/core/Tensor.h>

#include "sharding/picture.h"

namespace plait {

// Uneven tiles show their index ranges. A tensor that is pending and has no annotation is computed first.
Picture picture_of(const at::Tensor& tensor, PictureOptions options = {});
// Of a string such as "{devices=[2,2]0,1,2,3}", "{devices=[2,4]<=[4,2]T(1,0)}" or "{replicated}".
Picture picture_of(const std::string& sharding, const PictureOptions& options = {});

// The same as text. They print nothing.
inline std::string visualize_tensor_sharding(const at::Tensor& tensor, const PictureOptions& options = {}) {
  return to_string(picture_of(tensor, options));
}

inline std::string visualize_sharding(const std::string& sharding, const PictureOptions& options = {}) {
  return to_string(picture_of(sharding, options));
}

}  // namespace plait
