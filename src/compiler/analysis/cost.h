// What one node of a partitioned program costs the device that has the largest shards.
#pragma once

#include "compiler/target.h"
#include "ir/graph.h"

namespace plait {

int64_t local_bytes(const Value& value);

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
// The bytes that its kernel takes beside its operands and results.
int64_t workspace_of(const Graph& program, const Node& node, const Cluster& cluster);

}  // namespace plait
