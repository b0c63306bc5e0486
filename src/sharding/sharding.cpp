#include "sharding/sharding.h"

#include <algorithm>
#include <array>

#include "base/message.h"

namespace plait {

Sharding Sharding::of_axes(const Shape& shape, const std::vector<Axes>& axes) {
  Sharding sharding;
  for (size_t d = 0; d < shape.size(); ++d) sharding.dims.push_back(canonical({{shape[d], axes[d]}}));
  return sharding;
}

Axes Sharding::tiled_axes() const {
  Axes result;
  for (const Tiling& tiling : dims) {
    for (const SubDim& sub_dim : tiling) result.insert(result.end(), sub_dim.axes.begin(), sub_dim.axes.end());
  }
  return result;
}

bool Sharding::is_tiled() const {
  return std::ranges::any_of(dims, [](const Tiling& tiling) { return !tiling.empty(); });
}

bool Sharding::is_plain() const {
  return std::ranges::all_of(dims, [](const Tiling& tiling) { return tiling.size() <= 1; });
}

void add_to_largest(std::vector<Axes>& axes, const Shape& shape, const Axes& more) {
  if (shape.empty()) return;
  const int64_t dim = std::ranges::max(iota(shape.size()), {}, [&](int64_t d) {
    return std::pair{axes[d].empty() && (shape[d] >= tile_count(more) || shape[d] == std::ranges::max(shape)),
                     shape[d]};
  });
  axes[dim] = axes[dim] + more;
}

bool fits(const Sharding& sharding, const Shape& shape) {
  return std::ranges::equal(sharding.dims, shape, [](const Tiling& tiling, int64_t size) {
    int64_t total = 1;
    for (const SubDim& sub_dim : tiling) total *= sub_dim.size;
    return tiling.empty() || total == size;
  });
}

Shape local_shape(const Sharding& sharding, const Shape& shape, int64_t device) {
  Shape local(shape.size());
  for (size_t d = 0; d < shape.size(); ++d) local[d] = local_size(sharding.dims[d], shape[d], device);
  return local;
}

std::vector<Range> local_box(const Sharding& sharding, const Shape& shape, int64_t device) {
  PLAIT_ASSERT(sharding.is_plain(), to_string(sharding));
  std::vector<Range> box;
  for (size_t d = 0; d < shape.size(); ++d) {
    const Axes axes = axes_of(sharding.dims[d]);
    box.push_back(tile_range(shape[d], tile_count(axes), tile_index(axes, device)));
  }
  return box;
}

int64_t replica_index(const Sharding& sharding, int64_t device, int64_t device_count) {
  return tile_index(remaining_axes(sharding.axes(), device_count), device);
}

Sharding plain(const Sharding& sharding, const Shape& shape) {
  std::vector<Axes> axes;
  for (const Tiling& tiling : sharding.dims) axes.push_back(axes_of(tiling));
  Sharding result = Sharding::of_axes(shape, axes);
  result.stage = sharding.stage;
  return result;
}

Sharding without(const Sharding& sharding, const Axes& axes) {
  Sharding result;
  for (const Tiling& tiling : sharding.dims) result.dims.push_back(without(tiling, axes));
  return result;
}

bool refines(const Sharding& fine, const Sharding& coarse, const Shape& shape) {
  for (size_t d = 0; d < shape.size(); ++d) {
    if (!refines(fine.dims[d], coarse.dims[d], shape[d])) return false;
  }
  return true;
}

const char* to_string(Reduction reduction) {
  static constexpr std::array names{"sum", "mul", "max", "min", "and", "or"};
  return names.at(static_cast<size_t>(reduction));
}

std::string to_string(const Sharding& sharding) {
  std::string text = concat("[", join(sharding.dims, ", ", [](const Tiling& t) { return to_string(t); }), "]");
  if (!sharding.stage.is_everywhere())
    text += concat(" at ", sharding.stage.index, "{", to_string(sharding.stage.axes), "}");
  if (sharding.partial.empty()) return text;
  return concat(text, " ", to_string(sharding.reduction), "{", to_string(sharding.partial), "}");
}

void append_key(Key& key, const Axes& axes) {
  key.push_back(static_cast<int64_t>(axes.size()));
  for (const Axis& axis : axes) {
    key.insert(key.end(), {axis.stride, axis.size, axis.order != nullptr ? axis.order->id : 0});
  }
}

void append_key(Key& key, const Sharding& sharding) {
  key.push_back(static_cast<int64_t>(sharding.dims.size()));
  for (const Tiling& tiling : sharding.dims) {
    key.push_back(static_cast<int64_t>(tiling.size()));
    for (const SubDim& sub_dim : tiling) {
      key.push_back(sub_dim.size);
      append_key(key, sub_dim.axes);
    }
  }
  append_key(key, sharding.partial);
  append_key(key, sharding.stage.axes);
  key.insert(key.end(), {static_cast<int64_t>(sharding.reduction), sharding.stage.index});
}

}  // namespace plait
