#include "compiler/spmd/reshard.h"

#include <algorithm>

#include "ir/ops.h"

namespace plait {
namespace {

using Kind = Collective::Kind;
using Half = Collective::Half;

Kind kind_of_move(const Shape& shape, const Sharding& from, const Sharding& to) {
  if (product(shape) == 0 || refines(to, from, shape)) return Kind::none;
  if (refines(from, to, shape)) return Kind::all_gather;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (tile_count(axes_of(from.dims[d])) != tile_count(axes_of(to.dims[d]))) return Kind::all_to_all;
  }
  return from.is_plain() && to.is_plain() ? Kind::collective_permute : Kind::all_to_all;
}

// Among k devices, reading everyone's whole tensor moves k - 1 times its size. Reducing a part each and gathering
// the parts moves less than twice its size, but takes a second round.
Sharding spread_over(const Axes& axes, Sharding sharding, const Shape& shape) {
  constexpr int64_t kMinElements = 1 << 14;
  if (tile_count(axes) <= 2 || product(local_shape(sharding, shape, 0)) < kMinElements) return sharding;
  const int64_t dim = std::ranges::max(iota(shape.size()), {}, [&](int64_t d) {
    return sharding.dims[d].empty() ? std::min(shape[d], 8 * tile_count(axes)) : 0;
  });
  if (sharding.dims[dim].empty()) sharding.dims[dim] = canonical({{shape[dim], axes}});
  return sharding;
}

}  // namespace

std::vector<ReshardStep> plan_reshard(const Shape& shape, const Sharding& from, const Sharding& to) {
  std::vector<ReshardStep> steps;
  const auto add = [&](Kind kind, const Sharding& next, Half half = Half::both) {
    steps.push_back({reshard_collective(kind, shape, steps.empty() ? from : steps.back().to, next, half), next});
  };
  Sharding current = from.reduced();
  if (!from.partial.empty()) {
    for (size_t d = 0; d < shape.size(); ++d) {
      const Axes elsewhere = without(current.tiled_axes(), axes_of(current.dims[d]));
      current.dims[d] = extended(current.dims[d], without(to.dims[d], elsewhere), shape[d]);
    }
    const Axes unscattered = without(from.partial, current.tiled_axes());
    if (unscattered.empty()) {
      add(Kind::reduce_scatter, current);
    } else {
      if (unscattered != from.partial) add(Kind::reduce_scatter, {current.dims, unscattered, from.reduction});
      const Sharding spread = spread_over(unscattered, current, shape);
      add(Kind::all_reduce, spread, spread == current ? Half::both : Half::scatter);
      if (spread != current) add(Kind::all_reduce, current, Half::gather);
    }
  }
  if (current != to) add(kind_of_move(shape, current, to), to);
  return steps;
}

CallPtr reshard_call(Collective collective) {
  return std::make_shared<Call>(collective_call(ops::kReshard, std::move(collective)));
}

CallPtr reshard_call(Kind kind, const Value& from, const Value& to) {
  return reshard_call(reshard_collective(kind, from.type.shape, from.sharding, to.sharding));
}

}  // namespace plait
