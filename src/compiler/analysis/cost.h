// What one node of a partitioned program costs the device that has the largest shards.
#pragma once

#include "ir/graph.h"

namespace plait {

// Machines, as far as estimates need them. Rates are those that large operations reach, a second and a device.
struct Cluster {
  int64_t devices = 1;
  // These have consecutive ids.
  int64_t devices_per_host = 1;
  int64_t memory_bytes = 0;
  double flops = 1;
  // In float16 and bfloat16.
  double half_flops = 1;
  double memory_bandwidth = 1;
  // Bytes that a device receives, from its own host and from others.
  double link_bandwidth = 1;
  double network_bandwidth = 1;
  // Seconds for any kernel, any collective within a host, and any between hosts.
  double kernel_latency = 0;
  double link_latency = 0;
  double network_latency = 0;
  // GPUs copy while they compute. CPU devices fuse ops, and within a host they share out replicated products.
  bool has_gpus = false;
};

int64_t local_bytes(const Value& value);

// For a collective node.
struct Traffic {
  // As `metrics` spells it; "none" or "rest_of_all_reduce" if it is not counted.
  std::string kind;
  // Those along which data moves.
  Axes axes;
  int64_t bytes_received = 0;
};
Traffic traffic_of(const Graph& program, const Node& node);
double seconds_for(const Traffic& traffic, const Cluster& cluster);

// Those of matmuls, convolutions and attention. Other ops are bound by memory.
double flops_of(const Graph& program, const Node& node);
double seconds_for(const Graph& program, const Node& node, const Cluster& cluster);
// The bytes that its kernel takes beside its operands and results.
int64_t workspace_of(const Graph& program, const Node& node, const Cluster& cluster);

}  // namespace plait
