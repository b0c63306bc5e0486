// XLA's text form of a sharding.
//
//   {replicated}
//   {devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}     a grid of tiles, then the devices that fill it
//   {devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}   the same: 0..3 as [2,2], transposed
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "sharding/sharding.h"

namespace plait {

// Which devices hold which tile.
struct TileGrid {
  // Tiles along each dimension of the tensor. Empty for "{replicated}", which does not say the rank.
  Shape tiles;
  // Row-major over the tiles, with the replicas of a tile side by side. Empty if the text names no device.
  Shape devices;

  int64_t replicas() const { return static_cast<int64_t>(devices.size()) / product(tiles); }
};

// The most devices that a parsed string may name.
inline constexpr int64_t kMaxParsedDevices = 1 << 20;

// These take a plain sharding with nothing partial.
TileGrid tile_grid(const Sharding& sharding, int64_t device_count);
std::string to_hlo(const Sharding& sharding, int64_t device_count);
// Nothing if the mesh has a device order of its own.
std::optional<std::string> to_hlo_iota(const Sharding& sharding, int64_t device_count);

// Takes the forms above and "{maximal device=3}". Refuses anything else, naming the position.
TileGrid parse_hlo(std::string_view text);

}  // namespace plait
