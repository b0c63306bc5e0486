// What `evict` knows of each buffer as it goes through a program, and what it would cost to give one up.
#pragma once

#include <optional>

#include "compiler/analysis/footprint.h"

namespace plait {

struct Tenant {
  int64_t bytes = 0;
  // Its node, or -1 for an input.
  int maker = -1;
  // The nodes that are still to need it or a view of it, the nearest last. An output is needed after the last node.
  std::vector<int> uses{};
  // An input that lies on the device is also held from outside, until this node.
  int held_until = 0;
  bool is_resident = false;
  // Its copy on the host, and whether that takes memory now.
  ValueId on_host = -1;
  bool holds_host = false;
  bool has_been_read = false;
  // The time to make again the dearest of the tensors that rely on it for that.
  double burden = 0;

  int last_use() const { return uses.empty() ? -1 : uses.front(); }
};

// How a tensor that is given up is made again.
struct Chain {
  double seconds = 0;
  // What giving it up frees, less what must then stay.
  int64_t gain = 0;
  // The buffers that it is made from, however far back. Those in `revived` had been let go, and are kept after all.
  std::vector<ValueId> sources{};
  std::vector<ValueId> revived{};
};

class Tenancy {
 public:
  Tenancy(const Graph& program, const std::vector<bool>& donated, const Cluster& cluster);

  ValueId owner(ValueId id) const { return static_cast<ValueId>(footprint.owner[id]); }
  bool is_view(int n) const;
  // For a tensor that is next needed by the node `use`.
  std::optional<Chain> chain(ValueId id, int use);
  // What its own node costs to run again. One that nothing has read is only put off.
  double own_seconds(ValueId id) const;

  const Graph& program;
  const Footprint footprint;
  // By value. Only owners have bytes and uses.
  std::vector<Tenant> tenants;
  // By node: the time before it.
  std::vector<double> before{0};

 private:
  bool add_sources(int n, int use, int64_t bytes, Chain& chain);

  std::vector<bool> can_repeat_;
  // By value: the last search that met it.
  std::vector<int> seen_;
  int searches_ = 0;
};

}  // namespace plait
