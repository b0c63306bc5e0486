// How one dimension of a tensor is split.
//
// A dimension is a product of sub-dimensions, each split over its own axes. Merging [4, 16], split over x and y,
// gives one dimension tiled as (4, x)(16, y), and no data moves. A sub-dimension of size n over k tiles has tiles
// of ceil(n / k), clamped: 5 over 4 is 2, 2, 1, 0.
#pragma once

#include <vector>

#include "sharding/axis.h"

namespace plait {

struct SubDim {
  int64_t size = 1;
  Axes axes;

  bool operator==(const SubDim&) const = default;
};

// Major to minor, and always in the form that `canonical` gives. Empty for a dimension that is not split.
using Tiling = std::vector<SubDim>;

struct Range {
  int64_t start = 0;
  int64_t stop = 0;

  int64_t size() const { return stop - start; }
  bool operator==(const Range&) const = default;
};

// Joins sub-dimensions wherever the tiles stay the same.
Tiling canonical(const Tiling& tiling);
Axes axes_of(const Tiling& tiling);

Range tile_range(int64_t size, int64_t tiles, int64_t index);
int64_t local_size(const Tiling& tiling, int64_t size, int64_t device);
// The indices that a device holds, in ascending order. A tiling of one sub-dimension gives at most one range.
std::vector<Range> local_ranges(const Tiling& tiling, int64_t size, int64_t device);

// Where a device's tile of `fine` lies among the indices of its tile of `coarse`, if it is one run of those.
std::optional<Range> span_within(const Tiling& fine, const Tiling& coarse, int64_t size, int64_t device);

// The tiling of the dimension that merges dimensions of these sizes. Every device keeps its elements.
Tiling merge_dims(const std::vector<Tiling>& parts, const Shape& sizes);
// The inverse. Where no tilings of the parts keep every device's elements, gives near ones.
std::vector<Tiling> split_dim(const Tiling& tiling, const Shape& sizes);

// Stops splitting over whatever depends on `axes`. The other axes keep their meaning if the sizes divide.
Tiling without(const Tiling& tiling, const Axes& axes);
// `base`, split further as far as `wanted` agrees with it.
Tiling extended(const Tiling& base, const Tiling& wanted, int64_t size);
// Whether each device's tile of `fine` lies inside its tile of `coarse`.
bool refines(const Tiling& fine, const Tiling& coarse, int64_t size);

// "_" if whole, else such as "4{2:2}*16{2:1}".
std::string to_string(const Tiling& tiling);

}  // namespace plait
