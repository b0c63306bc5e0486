// The collectives of per-device code, which name their devices directly.
#pragma once

#include <string>
#include <vector>

#include "sharding/exchange.h"

namespace plait {

// Lists of equal length that together hold every device once.
using Groups = std::vector<Shape>;

// The devices that differ only on `axes`, each group in the order of its tile indices.
Groups groups_along(const Axes& axes, int64_t device_count);
// Refuses lists that are not groups, in the name of `caller`.
void check_groups(const Groups& groups, int64_t device_count, const std::string& caller);

// Every collective within a group has this form. Each member cuts its tensor along `split_dim` into one part a
// member (or sends all of it to each, for -1). What a member receives is joined along `concat_dim` (or reduced,
// for -1). So all_gather is (-1, d), all_reduce (-1, -1), reduce_scatter (d, -1) and all_to_all (d, e).
struct GroupExchange {
  int64_t split_dim = -1;
  int64_t concat_dim = -1;

  Shape result_shape(Shape shape, int64_t group_size) const;
  std::vector<Piece> pieces(const Shape& shape, const Shape& group, int64_t device) const;
};

// All of one peer's tensor.
Piece whole_piece(const Shape& shape, int64_t peer);

}  // namespace plait
