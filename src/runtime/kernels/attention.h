// Attention on [batch, heads, sequence, width].
#pragma once

#include <array>

#include "runtime/kernel.h"

namespace plait {

struct Attention {
  // What backward needs. `result` and `logsumexp` may be those over more keys than these.
  struct Outcome {
    at::Tensor gradient;
    at::Tensor result;
    at::Tensor logsumexp;
  };

  const Frame& frame;
  at::Tensor query;
  // These two may have fewer heads.
  at::Tensor key;
  at::Tensor value;
  // Added to the scores; may be undefined.
  at::Tensor mask;
  // Query i sees the keys up to i.
  bool causal = false;
  double scale = 1;
  double dropout = 0;
  // With dropout: the random stream.
  int64_t seed = 0;
  int64_t call = 0;

  // From the node's arguments. 16-bit tensors become float32 if the device has only a part of a result.
  explicit Attention(const Frame& of);

  // The result, and the logarithm of each row's sum of exponentials. A row that may look nowhere gives zeros.
  std::array<at::Tensor, 2> forward() const;
  // The gradients of query, key and value.
  std::array<at::Tensor, 3> backward(const Outcome& given) const;

  // The whole tensor of which `query` is a shard.
  const Value& whole_query() const;
};

}  // namespace plait
