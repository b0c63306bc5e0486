// What one node of a partitioned program costs the device that has the largest shards.
#pragma once

#include "compiler/target.h"
#include "ir/graph.h"

namespace plait {

int64_t local_bytes(const Value& value);
// PyTorch takes pinned memory in powers of two.
int64_t pinned_bytes(int64_t bytes);
// One way between a device and the host.
double transfer_seconds(int64_t bytes, const Cluster& cluster);

// For a collective node.
struct Traffic {
  // The collective's own, or `none` if nothing moves.
  Collective::Kind kind = Collective::Kind::none;
  // Those along which data moves.
  Axes axes;
  int64_t bytes_received = 0;
};
Traffic traffic_of(const Graph& program, const Node& node);
double seconds_for(const Traffic& traffic, const Cluster& cluster);

// Those of matmuls, convolutions and attention. Other ops are bound by memory.
double flops_of(const Graph& program, const Node& node);
// Read and written by its kernel, and that kernel's time. A view has none, unless it must copy.
int64_t bytes_moved(const Graph& program, const Node& node);
double kernel_seconds(const Graph& program, const Node& node, const Cluster& cluster);
// For any node, if nothing runs beside it.
double seconds_of(const Graph& program, const Node& node, const Cluster& cluster);

}  // namespace plait
