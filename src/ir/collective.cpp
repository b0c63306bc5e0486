#include "ir/collective.h"

#include <array>

#include "ir/graph.h"

namespace plait {
namespace {

using Kind = Collective::Kind;

// Whether the devices along `axes` hold, in `fine`, equal and consecutive parts of their tile of `coarse`.
bool cuts_evenly(const Tiling& fine, const Tiling& coarse, const Axes& axes, int64_t size) {
  return fine.size() == 1 && coarse.size() <= 1 && axes_of(fine) == joined(axes_of(coarse) + axes) &&
         size % tile_count(axes_of(fine)) == 0;
}

// Nothing, if the reshard is irregular.
GroupExchange regular_exchange(const Shape& shape, const Sharding& from, const Sharding& to, const Axes& axes) {
  GroupExchange exchange;
  for (int64_t d = 0; d < std::ssize(shape); ++d) {
    if (from.dims[d] == to.dims[d]) continue;
    if (cuts_evenly(to.dims[d], from.dims[d], axes, shape[d])) {
      exchange.split_dim = d;
    } else if (cuts_evenly(from.dims[d], to.dims[d], axes, shape[d])) {
      exchange.concat_dim = d;
    } else {
      return {};
    }
  }
  return exchange;
}

// The axes on which the members differ, if they are digits of the plain order.
Axes axes_of_group(const Shape& members) {
  Axes axes;
  for (int64_t place = 1; place < std::ssize(members); place *= axes.front().size) {
    const int64_t stride = members[place] - members[0];
    int64_t size = 2;
    while (place * size < std::ssize(members) && members[place * size] == members[0] + size * stride) ++size;
    if (stride <= 0) return {};
    axes.insert(axes.begin(), {stride, size});
  }
  return axes;
}

}  // namespace

Collective reshard_collective(Kind kind, const Shape& shape, const Sharding& from, const Sharding& to,
                              Collective::Half half) {
  Axes axes = without(from.partial, to.partial);
  const Reduction reduction = axes.empty() ? Reduction::sum : from.reduction;
  for (size_t d = 0; d < shape.size(); ++d) {
    const Tiling& had = from.dims[d];
    const Tiling& wanted = to.dims[d];
    if (had.empty() || had == wanted || refines(wanted, had, shape[d])) continue;
    axes = axes + without(axes_of(had), refines(had, wanted, shape[d]) ? axes_of(wanted) + axes : axes);
  }
  if (from.stage != to.stage) axes = axes + from.stage.axes;
  const GroupExchange exchange = regular_exchange(shape, from, to, axes);
  return {kind, std::move(axes), exchange.split_dim, exchange.concat_dim, reduction, half};
}

Collective group_collective(const Groups& groups, GroupExchange exchange, Reduction reduction) {
  const bool reduces = exchange.concat_dim < 0;
  const Kind unsplit = reduces ? Kind::all_reduce : Kind::all_gather;
  const Kind split = reduces ? Kind::reduce_scatter : Kind::all_to_all;
  return {.kind = exchange.split_dim < 0 ? unsplit : split,
          .axes = axes_of_group(groups[0]),
          .split_dim = exchange.split_dim,
          .concat_dim = exchange.concat_dim,
          .reduction = reduction,
          .groups = groups};
}

Call collective_call(const char* op, Collective collective) {
  return {op, {{"self", Operand{0}}, {"by", std::move(collective)}}};
}

const Collective* collective_of(const Node& node) {
  const std::vector<Argument>& arguments = node.call->arguments;
  return arguments.empty() ? nullptr : std::get_if<Collective>(&arguments.back().value);
}

const char* to_string(Kind kind) {
  static constexpr std::array names{"none",           "all_reduce", "all_gather",
                                    "reduce_scatter", "all_to_all", "collective_permute"};
  return names.at(static_cast<size_t>(kind));
}

const char* to_string(Collective::Half half) {
  static constexpr std::array names{"both", "scatter", "gather"};
  return names.at(static_cast<size_t>(half));
}

void append_key(Key& key, const Collective& collective) {
  key.insert(key.end(), {static_cast<int64_t>(collective.kind), collective.split_dim, collective.concat_dim,
                         static_cast<int64_t>(collective.reduction), static_cast<int64_t>(collective.half),
                         std::ssize(collective.groups)});
  append_key(key, collective.axes);
  for (const Shape& group : collective.groups) append_list(key, group);
  append_list(key, collective.sources);
}

}  // namespace plait
