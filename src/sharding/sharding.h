// Where the elements of a tensor live.
#pragma once

#include <string>
#include <vector>

#include "base/cache.h"
#include "sharding/tiling.h"

namespace plait {

enum class Reduction : uint8_t { sum, product, max, min, logical_and, logical_or };

struct Sharding {
  // One a dimension. The tensor is replicated over the axes that appear nowhere.
  std::vector<Tiling> dims;
  // The tensor is the reduction of what the devices along these axes hold.
  Axes pending{};
  Reduction reduction = Reduction::sum;

  static Sharding replicated(size_t rank) { return {std::vector<Tiling>(rank)}; }
  // One factor a dimension, which is all that a user's spec can say.
  static Sharding of_axes(const Shape& shape, const std::vector<Axes>& axes);

  Axes tiled_axes() const;
  Axes axes() const { return tiled_axes() + pending; }
  bool is_tiled() const;
  // Whether every shard is one box.
  bool is_plain() const;
  // The same tiles once the pending reduction is done.
  Sharding reduced() const { return {dims}; }

  bool operator==(const Sharding&) const = default;
};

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
