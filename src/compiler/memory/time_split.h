// Spreads a split in time through a fused program, by the rules that split it over devices.
#pragma once

#include <optional>

#include "compiler/target.h"
#include "ir/graph.h"

namespace plait {

// How a node runs tile by tile. Its results either have every digit of the time axis, or none and are then sums.
struct TiledNode {
  // By slot: the operands, then the results.
  std::vector<Sharding> shardings;
  CallPtr call;
};

struct TimeSplit {
  Axis time;
  // By node.
  std::vector<std::optional<TiledNode>> nodes;

  bool splits(const Sharding& sharding) const;
};

// Cuts each device's rows of the first result of each of the `seeds`, which are nodes, into tiles. That spreads to
// every `allowed` node that can follow, but not into the weights. `batch` is a device's rows of the batch, which a
// seed may have merged with their positions. With 2 tiles:
//
//   %y: f32[8, 4] [8{2:1}, _] = aten::mm(%x, mat2=%w)    %x and %y become [8{2:1,2:time}, _], and %w stays whole
TimeSplit split_in_time(const Graph& program, const std::vector<int>& seeds, int64_t batch,
                        const std::vector<bool>& allowed, Axis time, const Platform& platform);

}  // namespace plait
