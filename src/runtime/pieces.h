// Moving and reducing the pieces of an exchange between tensors that one thread can read.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/stream.h"
#include "runtime/strides.h"
#include "sharding/exchange.h"

namespace plait {

Window source_part(const at::Tensor& shard, const Piece& piece);
Window target_part(const at::Tensor& shard, const Piece& piece);

// Writes the reduction of `parts`, in their order, to `target`. One part is a copy. The parts may be float32 for a
// 16-bit target.
void reduce_into(const Window& target, c10::ArrayRef<Window> parts, Reduction reduction = Reduction::sum);
// Adding it changes nothing, not even the sign of a zero.
c10::Scalar minus_zero(c10::ScalarType dtype);
// Fills with the value that changes nothing in a reduction.
void fill_with_identity(const at::Tensor& target, Reduction reduction);

// A new tensor whose dimensions lie in memory in the order of `like`'s, which keeps copies between them fast.
at::Tensor empty_in_order_of(Stream& stream, const at::Tensor& like, const Shape& shape, c10::ScalarType dtype);

// On the stream's device: a copy of a device's shard of a whole tensor.
at::Tensor take_shard(Stream& stream, const at::Tensor& whole, const Sharding& sharding, int64_t device);
// The same on the host.
at::Tensor take_shard(const at::Tensor& whole, const Sharding& sharding, int64_t device);

}  // namespace plait
