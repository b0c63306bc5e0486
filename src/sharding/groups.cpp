#include "sharding/groups.h"

#include <algorithm>

#include "base/message.h"

namespace plait {

Groups groups_along(const Axes& axes, int64_t device_count) {
  Groups groups;
  for (int64_t device = 0; device < device_count; ++device) {
    if (tile_index(axes, device) != 0) continue;
    Shape& group = groups.emplace_back(iota(tile_count(axes)));
    for (int64_t& member : group) member = with_tile_index(axes, device, member);
  }
  return groups;
}

void check_groups(const Groups& groups, int64_t device_count, const std::string& caller) {
  const auto shown = [&] { return concat("[", join(groups, ", ", bracketed<Shape>), "]"); };
  Shape members;
  for (const Shape& group : groups) {
    if (group.size() != groups[0].size()) refuse(caller, ": groups must have one size, but got ", shown(), ".");
    members.insert(members.end(), group.begin(), group.end());
  }
  std::ranges::sort(members);
  if (members != iota(device_count)) {
    refuse(caller, ": groups must hold each device from 0 to ", device_count - 1, " once, but got ", shown(), ".");
  }
}

Shape GroupExchange::result_shape(Shape shape, int64_t group_size) const {
  if (split_dim >= 0) shape[split_dim] /= group_size;
  if (concat_dim >= 0) shape[concat_dim] *= group_size;
  return shape;
}

std::vector<Piece> GroupExchange::pieces(const Shape& shape, const Shape& group, int64_t device) const {
  Piece part = whole_piece(shape, device);
  if (split_dim >= 0) {
    Span& span = part.spans[split_dim];
    span.length /= std::ssize(group);
    span.source = span.length * (std::ranges::find(group, device) - group.begin());
  }
  if (concat_dim < 0) return {{group, part.spans}};
  std::vector<Piece> result;
  for (const int64_t peer : group) {
    result.push_back({{peer}, part.spans});
    part.spans[concat_dim].target += part.spans[concat_dim].length;
  }
  return result;
}

Piece whole_piece(const Shape& shape, int64_t peer) {
  Piece piece{{peer}, {}};
  for (const int64_t size : shape) piece.spans.push_back({0, 0, size});
  return piece;
}

}  // namespace plait
