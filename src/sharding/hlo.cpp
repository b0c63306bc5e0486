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
  return joined(tiled + remaining_axes(tiled, device_count));
}

std::string wrap(const Sharding& sharding, int64_t device_count, const std::string& devices) {
  if (!sharding.is_tiled()) return "{replicated}";
  Shape tiles = tile_counts(sharding);
  const int64_t replicas = device_count / product(tiles);
  if (replicas > 1) tiles.push_back(replicas);
  return concat("{devices=[", join(tiles, ","), "]", devices, replicas > 1 ? " last_tile_dim_replicate}" : "}");
}

}  // namespace

TileGrid tile_grid(const Sharding& sharding, int64_t device_count) {
  const Axes digits = listing_order(sharding, device_count);
  TileGrid grid{tile_counts(sharding), iota(device_count)};
  for (int64_t& device : grid.devices) device = with_tile_index(digits, 0, device);
  return grid;
}

std::string to_hlo(const Sharding& sharding, int64_t device_count) {
  return wrap(sharding, device_count, join(tile_grid(sharding, device_count).devices, ","));
}

std::optional<std::string> to_hlo_iota(const Sharding& sharding, int64_t device_count) {
  const Axes digits = listing_order(sharding, device_count);
  if (!digits.empty() && digits.front().order != nullptr) return std::nullopt;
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
