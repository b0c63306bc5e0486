#include "compiler/spmd/reshard.h"

#include <algorithm>
#include <array>

#include "ir/ops.h"

namespace plait {
namespace {

Collective kind_of_move(const Shape& shape, const Sharding& from, const Sharding& to) {
  if (product(shape) == 0 || refines(to, from, shape)) return Collective::none;
  if (refines(from, to, shape)) return Collective::all_gather;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (tile_count(axes_of(from.dims[d])) != tile_count(axes_of(to.dims[d]))) return Collective::all_to_all;
  }
  return from.is_plain() && to.is_plain() ? Collective::collective_permute : Collective::all_to_all;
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

const char* to_string(Collective kind) {
  static constexpr std::array names{ops::kNoCollective, "all_reduce",         "all_gather",        "reduce_scatter",
                                    "all_to_all",       "collective_permute", "rest_of_all_reduce"};
  return names.at(static_cast<size_t>(kind));
}

CallPtr reshard_call(Collective kind) {
  auto call = std::make_shared<Call>(ops::unary(ops::kReshard));
  call->set("kind", std::string(to_string(kind)));
  return call;
}

std::vector<ReshardStep> plan_reshard(const Shape& shape, const Sharding& from, const Sharding& to) {
  std::vector<ReshardStep> steps;
  Sharding current = from.reduced();
  if (!from.partial.empty()) {
    for (size_t d = 0; d < shape.size(); ++d) {
      const Axes elsewhere = without(current.tiled_axes(), axes_of(current.dims[d]));
      current.dims[d] = extended(current.dims[d], without(to.dims[d], elsewhere), shape[d]);
    }
    const Axes unscattered = without(from.partial, current.tiled_axes());
    if (unscattered != from.partial) {
      steps.push_back({Collective::reduce_scatter, {current.dims, unscattered, from.reduction}});
    }
    if (!unscattered.empty()) {
      const Sharding spread = spread_over(unscattered, current, shape);
      steps.push_back({Collective::all_reduce, spread});
      if (spread != current) steps.push_back({Collective::rest_of_all_reduce, current});
    } else {
      steps.back().to = current;
    }
  }
  if (current != to) steps.push_back({kind_of_move(shape, current, to), to});
  return steps;
}

}  // namespace plait
