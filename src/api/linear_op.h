// Autograd for plait's own ops. All are linear, so the gradient of each is another such op.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace plait {

using TensorFunction = std::function<at::Tensor(const at::Tensor&)>;

// `forward` gives a new tensor. If `transposed` is differentiable, so is the gradient.
at::Tensor apply_linear(const at::Tensor& input, const TensorFunction& forward, TensorFunction transposed);

}  // namespace plait
