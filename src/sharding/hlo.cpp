#include "sharding/hlo.h"

#include <algorithm>

#include "base/message.h"

namespace plait {
namespace {

Shape tile_counts(const Sharding& sharding) {
  Shape tiles;
  for (const Tiling& tiling : sharding.dims) tiles.push_back(tile_count(axes_of(tiling)));
  return tiles;
}

// The digits of a place in the list of devices.
Axes listing_order(const Sharding& sharding, int64_t device_count) {
  const Axes tiled = sharding.tiled_axes();
  return joined(tiled + remaining_axes(tiled + sharding.stage.axes, device_count));
}

std::string wrap(const Sharding& sharding, int64_t device_count, const std::string& devices) {
  if (sharding.is_replicated()) return "{replicated}";
  const int64_t holders = device_count / tile_count(sharding.stage.axes);
  if (holders == 1) return concat("{maximal device=", devices, "}");
  Shape tiles = tile_counts(sharding);
  const int64_t replicas = holders / product(tiles);
  if (replicas > 1) tiles.push_back(replicas);
  return concat("{devices=[", join(tiles, ","), "]", devices, replicas > 1 ? " last_tile_dim_replicate}" : "}");
}

}  // namespace

TileGrid tile_grid(const Sharding& sharding, int64_t device_count) {
  const Axes digits = listing_order(sharding, device_count);
  TileGrid grid{tile_counts(sharding), iota(tile_count(digits))};
  const int64_t first = with_tile_index(sharding.stage.axes, 0, sharding.stage.index);
  for (int64_t& device : grid.devices) device = with_tile_index(digits, first, device);
  return grid;
}

std::string to_hlo(const Sharding& sharding, int64_t device_count) {
  return wrap(sharding, device_count, join(tile_grid(sharding, device_count).devices, ","));
}

std::optional<std::string> to_hlo_iota(const Sharding& sharding, int64_t device_count) {
  const Axes digits = listing_order(sharding, device_count);
  if (!sharding.stage.is_everywhere() || (!digits.empty() && digits.front().order != nullptr)) return std::nullopt;
  Axes natural = digits;
  std::ranges::sort(natural, std::greater<>(), &Axis::stride);
  std::string devices = concat("<=[", join(natural, ",", [](const Axis& axis) { return axis.size; }), "]");
  if (digits.size() > 1) {
    const auto place = [&](const Axis& axis) { return std::ranges::find(natural, axis) - natural.begin(); };
    devices += concat("T(", join(digits, ",", place), ")");
  }
  return wrap(sharding, device_count, devices);
}

}  // namespace plait
