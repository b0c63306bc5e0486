#include "compiler/reshard.h"

#include <array>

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

}  // namespace

const char* to_string(Collective kind) {
  static constexpr std::array names{"none",           "all_reduce", "all_gather",
                                    "reduce_scatter", "all_to_all", "collective_permute"};
  return names.at(static_cast<size_t>(kind));
}

std::vector<ReshardStep> plan_reshard(const Shape& shape, const Sharding& from, const Sharding& to) {
  std::vector<ReshardStep> steps;
  Sharding current = from.reduced();
  if (!from.pending.empty()) {
    for (size_t d = 0; d < shape.size(); ++d) {
      const Axes elsewhere = without(current.tiled_axes(), axes_of(current.dims[d]));
      current.dims[d] = extended(current.dims[d], without(to.dims[d], elsewhere), shape[d]);
    }
    const Axes unscattered = without(from.pending, current.tiled_axes());
    if (unscattered != from.pending) {
      steps.push_back({Collective::reduce_scatter, {current.dims, unscattered, from.reduction}});
    }
    if (!unscattered.empty()) {
      steps.push_back({Collective::all_reduce, current});
    } else {
      steps.back().to = current;
    }
  }
  if (current != to) steps.push_back({kind_of_move(shape, current, to), to});
  return steps;
}

}  // namespace plait
