// What one device reads from the others in a collective. Every collective is such a list of pieces, each
// copied from the peers' source shards straight into the device's target shard.
#pragma once

#include <vector>

#include "sharding/sharding.h"

namespace plait {

// Along one dimension, `count` runs of `length` elements, in indices local to each shard.
struct Span {
  int64_t source = 0;
  int64_t target = 0;
  int64_t length = 0;
  int64_t count = 1;
  int64_t source_step = 0;
  int64_t target_step = 0;
};

struct Piece {
  // Several peers' elements are reduced, in this order.
  Shape peers;
  std::vector<Span> spans;

  int64_t elements() const;
};

// The pieces that fill `device`'s shard of `to`. What is partial in `from` but not in `to` is reduced.
// Of a tile's replicas, the one read is the device itself or the one that differs from it least.
std::vector<Piece> reshard_pieces(const Shape& shape, const Sharding& from, const Sharding& to, int64_t device);

}  // namespace plait
