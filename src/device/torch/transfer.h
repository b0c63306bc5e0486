// Copies to, from and within the device.
#pragma once

#include <ATen/core/Tensor.h>

namespace plait {

// Tensor::copy_, where either side is on the device.
void copy(const at::Tensor& target, const at::Tensor& source);

// A private CPU copy of any tensor, without autograd history. Runs what the tensor depends on.
at::Tensor snapshot(const at::Tensor& tensor);

}  // namespace plait
