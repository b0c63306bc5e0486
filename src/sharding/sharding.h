// Where the elements of a tensor live.
#pragma once

#include <string>
#include <vector>

#include "base/cache.h"
#include "sharding/tiling.h"

namespace plait {

enum class Reduction : uint8_t { sum, product, max, min, logical_and, logical_or };

// A slice of the mesh, such as a pipeline's stage: the devices whose digits on `axes` spell `index`. With no axes,
// it is all of them.
struct Stage {
  Axes axes;
  int64_t index = 0;

  bool is_everywhere() const { return axes.empty(); }
  bool has(int64_t device) const { return tile_index(axes, device) == index; }
  bool operator==(const Stage&) const = default;
};

struct Sharding {
  // One a dimension. The tensor is replicated over the axes that appear nowhere.
  std::vector<Tiling> dims;
  // The tensor is the reduction of what the devices along these axes hold.
  Axes partial{};
  Reduction reduction = Reduction::sum;
  // The other devices hold nothing.
  Stage stage{};

  static Sharding replicated(size_t rank) { return {std::vector<Tiling>(rank)}; }
  // One sub-dimension a dimension, which is all that a user's spec can say.
  static Sharding of_axes(const Shape& shape, const std::vector<Axes>& axes);

  Axes tiled_axes() const;
  Axes axes() const { return tiled_axes() + partial + stage.axes; }
  bool is_tiled() const;
  // Whether every device holds all of it.
  bool is_replicated() const { return !is_tiled() && stage.is_everywhere(); }
  // Whether every shard is one box.
  bool is_plain() const;
  // The tiles alone: with nothing partial, and on no stage.
  Sharding reduced() const { return {dims}; }

  bool operator==(const Sharding&) const = default;
};

// Adds `more` to the axes of the largest dimension that is still whole, or if there is none, to those of the
// largest.
void add_to_largest(std::vector<Axes>& axes, const Shape& shape, const Axes& more);

// Whether it has a tiling for each dimension, of that dimension's size.
bool fits(const Sharding& sharding, const Shape& shape);

Shape local_shape(const Sharding& sharding, const Shape& shape, int64_t device);
// A device's shard of a plain sharding.
std::vector<Range> local_box(const Sharding& sharding, const Shape& shape, int64_t device);
// Numbers the devices that hold the same shard.
int64_t replica_index(const Sharding& sharding, int64_t device, int64_t device_count);

// The plain sharding with the same axes on each dimension.
Sharding plain(const Sharding& sharding, const Shape& shape);
Sharding without(const Sharding& sharding, const Axes& axes);
bool refines(const Sharding& fine, const Sharding& coarse, const Shape& shape);

const char* to_string(Reduction reduction);
// Such as "[8{2:1}, _] sum{2:2}".
std::string to_string(const Sharding& sharding);
void append_key(Key& key, const Axes& axes);
void append_key(Key& key, const Sharding& sharding);

}  // namespace plait
