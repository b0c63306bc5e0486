// One device's part of the reductions that ATen's kernels cannot split.
#include <ranges>

#include "compiler/ops/op.h"
#include "ir/ops.h"
#include "runtime/kernel.h"

namespace plait {
namespace {

using at::Tensor;

void moment(Frame& frame) {
  const Shape dims = Op(frame.program, frame.node).integers("dim");
  const Tensor& x = frame.operands[0];
  const Tensor centre = frame.named("centre");
  frame.results[0] = (centre.defined() ? x.sub(centre).square_() : x).sum(dims, true, at::kDouble);
}

// Turns places in a device's shard into indices of the whole dimension.
Tensor whole_indices(Tensor places, const Tiling& tiling, int64_t device) {
  if (tiling.empty()) return places;
  const Tensor indices = places.new_zeros(places.sizes());
  int64_t stride = 1;
  for (const SubDim& part : tiling | std::views::reverse) {
    const Range own = tile_range(part.size, tile_count(part.axes), tile_index(part.axes, device));
    indices.add_(places.remainder(own.size()).add_(own.start), stride);
    places = places.div(own.size(), "floor");
    stride *= part.size;
  }
  return indices;
}

void first_extreme(Frame& frame) {
  const Op op(frame.program, frame.node);
  const int64_t dim = op.integer("dim");
  const Tensor& x = frame.operands[0];
  const auto [own, places] = op.flag("greatest") ? x.max(dim, true) : x.min(dim, true);
  const Value& whole = frame.operand_value(0);
  frame.results[0] =
      whole_indices(places, whole.sharding.dims[dim], frame.device)
          .masked_fill_(own.ne(frame.named("best")).logical_and_(own.eq(own)), whole.type.shape[dim]);
}

}  // namespace

void add_reduction_kernels(KernelTable& table) {
  table[ops::kMoment] = always(moment);
  table[ops::kFirstExtreme] = always(first_extreme);
}

}  // namespace plait
