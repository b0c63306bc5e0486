// Fused attention on [batch, heads, sequence, width], on either kind of device.
#pragma once

#include <array>

#include "runtime/kernel.h"

namespace plait {

struct Attention {
  at::Tensor query;
  // These two may have fewer heads.
  at::Tensor key;
  at::Tensor value;
  // Added to the scores; may be undefined.
  at::Tensor mask;
  // Query i sees the keys up to i.
  bool causal = false;
  std::optional<double> scale;

  // From the arguments of PyTorch's op.
  static Attention of(const Frame& frame);

  // The result, and the logarithm of each row's sum of exponentials.
  std::array<at::Tensor, 2> forward() const;
  // The gradients of query, key and value. `result` and `logsumexp` may be those over more keys than these.
  std::array<at::Tensor, 3> backward(const at::Tensor& gradient, const at::Tensor& result,
                                     const at::Tensor& logsumexp) const;
};

inline at::Tensor dense_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

// With the kernels of vector/matrices.h.
bool suits_own_kernel(const Attention& attention);
std::array<at::Tensor, 2> own_attention(const Attention& attention);
std::array<at::Tensor, 3> own_attention_backward(const Attention& attention, const at::Tensor& gradient,
                                                 const at::Tensor& result, const at::Tensor& logsumexp);

}  // namespace plait
