#include "runtime/pieces.h"

#include <ATen/ops/add.h>
#include <ATen/ops/bitwise_and.h>
#include <ATen/ops/bitwise_or.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/mul.h>

#include <algorithm>
#include <limits>

#include "runtime/cpu/plain_sum.h"
#include "runtime/dtype.h"

namespace plait {
namespace {

// A span of several runs takes two dimensions of the view.
Window part(const at::Tensor& shard, const Piece& piece, int64_t Span::* start, int64_t Span::* step) {
  at::DimVector sizes;
  at::DimVector strides;
  int64_t offset = shard.storage_offset();
  for (int64_t d = 0; d < shard.dim(); ++d) {
    const Span& span = piece.spans[d];
    offset += span.*start * shard.stride(d);
    if (span.count > 1) {
      sizes.push_back(span.count);
      strides.push_back(span.*step * shard.stride(d));
    }
    sizes.push_back(span.length);
    strides.push_back(shard.stride(d));
  }
  return {&shard, std::move(sizes), std::move(strides), offset};
}

void combine(at::Tensor target, const at::Tensor& a, const at::Tensor& b, Reduction reduction) {
  switch (reduction) {
    case Reduction::sum: at::add_out(target, a, b); break;
    case Reduction::product: at::mul_out(target, a, b); break;
    case Reduction::max: at::maximum_out(target, a, b); break;
    case Reduction::min: at::minimum_out(target, a, b); break;
    case Reduction::logical_and: at::bitwise_and_out(target, a, b); break;
    case Reduction::logical_or: at::bitwise_or_out(target, a, b); break;
  }
}

c10::Scalar extreme(DType dtype, bool highest) {
  if (!is_integral(dtype)) return std::numeric_limits<double>::infinity() * (highest ? 1 : -1);
  if (dtype == DType::boolean) return highest;
  if (dtype == DType::uint8) return highest ? 255 : 0;
  const int64_t top = std::numeric_limits<int64_t>::max() >> (64 - 8 * element_bytes(dtype));
  return highest ? top : -top - 1;
}

void fill_shard(const at::Tensor& shard, const at::Tensor& whole, const Sharding& sharding, int64_t device) {
  for (const Piece& piece :
       reshard_pieces(whole.sizes().vec(), Sharding::replicated(whole.dim()), sharding, device))
    reduce_into(target_part(shard, piece), source_part(whole, piece));
}

}  // namespace

Window source_part(const at::Tensor& shard, const Piece& piece) {
  return part(shard, piece, &Span::source, &Span::source_step);
}

Window target_part(const at::Tensor& shard, const Piece& piece) {
  return part(shard, piece, &Span::target, &Span::target_step);
}

void reduce_into(const Window& window, c10::ArrayRef<Window> parts, Reduction reduction) {
  const bool sums = parts.size() == 1 || reduction == Reduction::sum;
  if (sums && cpu::try_plain_sum(window, parts)) return;
  const at::Tensor target = window.tensor();
  if (parts.size() == 1) {
    target.copy_(parts[0].tensor());
    return;
  }
  // A half-precision sum is rounded once, however many devices add to it.
  const c10::ScalarType wide = to_torch(accumulation_type(from_torch(target.scalar_type())));
  const bool widens = parts.size() > 2 && wide != target.scalar_type();
  const auto here = [&](const Window& part) { return part.tensor().to(target.device()); };
  const at::Tensor total = widens ? parts[0].tensor().to(target.device(), wide, false, /*copy=*/true) : target;
  combine(total, widens ? total : here(parts[0]), here(parts[1]), reduction);
  for (const Window& next : parts.slice(2)) combine(total, total, here(next), reduction);
  if (widens) target.copy_(total);
}

c10::Scalar minus_zero(c10::ScalarType dtype) {
  return c10::isComplexType(dtype) ? c10::Scalar(c10::complex<double>(-0.0, -0.0)) : c10::Scalar(-0.0);
}

void fill_with_identity(const at::Tensor& target, Reduction reduction) {
  if (reduction == Reduction::max || reduction == Reduction::min) {
    target.fill_(extreme(from_torch(target.scalar_type()), reduction == Reduction::min));
  } else {
    target.fill_(reduction == Reduction::product ? 1 : minus_zero(target.scalar_type()));
  }
}

at::Tensor empty_in_order_of(Stream& stream, const at::Tensor& like, const Shape& shape, c10::ScalarType dtype) {
  if (like.is_contiguous()) return stream.empty(shape, dtype);
  const auto distance = [&](int64_t d) {
    return like.stride(d) == 0 ? std::numeric_limits<int64_t>::max() : like.stride(d);
  };
  at::DimVector strides(shape.size(), 1);
  for (int64_t d = 0; d < like.dim(); ++d) {
    for (int64_t inner = 0; inner < like.dim(); ++inner) {
      if (std::pair{distance(inner), d} < std::pair{distance(d), inner})
        strides[d] *= std::max<int64_t>(shape[inner], 1);
    }
  }
  return stream.empty(shape, strides, dtype);
}

at::Tensor take_shard(Stream& stream, const at::Tensor& whole, const Sharding& sharding, int64_t device) {
  return stream.upload(local_shape(sharding, whole.sizes().vec(), device), whole.scalar_type(),
                       [&](const at::Tensor& shard) { fill_shard(shard, whole, sharding, device); });
}

at::Tensor take_shard(const at::Tensor& whole, const Sharding& sharding, int64_t device) {
  at::Tensor shard = whole.new_empty(local_shape(sharding, whole.sizes().vec(), device));
  fill_shard(shard, whole, sharding, device);
  return shard;
}

}  // namespace plait
