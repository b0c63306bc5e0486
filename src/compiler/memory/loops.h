// Puts the nodes that are split in time into loops, and writes those out tile by tile.
#pragma once

#include "compiler/memory/saving.h"
#include "compiler/memory/time_split.h"

namespace plait {

// A loop takes tiled nodes in their order, until one needs a whole tensor that the loop has yet to finish. The
// other nodes go before the loop, or after it if they depend on it. A tile that a later loop reads stays a tensor
// of its own. So this, split along the rows of %x:
//
//   %y = mm(%x, %w); %g = exp(%y); %d = mm(permute(%x), %g)
//
// becomes
//
//   %x0 = take_tile(%x); %y0 = mm(%x0, %w); %g0 = exp(%y0); %d0 = mm(permute(%x0), %g0)
//   %x1 = take_tile(%x); %y1 = mm(%x1, %w); %g1 = exp(%y1); %d = add_matmul(%d0!, permute(%x1), %g1)
class Loops {
 public:
  Loops(const Graph& program, TimeSplit split);

  int count() const { return count_; }
  // The elements on a device of the largest tiled tensor that outlives its loop.
  int64_t largest_spill() const { return largest_spill_; }
  // Nothing if there is no loop, or if a tile of a whole tensor would not be one box of it. Values keep their ids.
  std::optional<Rewritten> write(const Cluster& cluster) const;

 private:
  class Writer;

  bool is_tiled(int n) const { return split_.nodes[n].has_value(); }
  const TiledNode& tiled(int n) const;
  // Null unless the value is made tile by tile.
  const Sharding* made_as(ValueId id) const;
  // Whether the node reads the operand's tiles as they were made.
  bool reads_tiles(int n, size_t operand) const;
  bool is_one_box(ValueId id, const Sharding& tiles) const;
  void leave_out_idle_views();
  void gather_loops();

  const Graph& program_;
  TimeSplit split_;
  // By value: its node and slot; whether it is needed whole; and an equal one that is read in its place.
  std::vector<std::pair<int, size_t>> makers_;
  std::vector<bool> is_needed_whole_;
  Shape twin_;
  // Each is a loop, or a node that is not tiled.
  std::vector<std::vector<int>> steps_;
  int count_ = 0;
  int64_t largest_spill_ = 0;
};

}  // namespace plait
