// What the compiler and the cost model know of the machines.
#pragma once

#include "sharding/axis.h"

namespace plait {

// What sets one kind of device apart. Passes read these traits, and never ask which kind it is.
struct Platform {
  // As pictures label a device.
  const char* name;
  // Kernels are queued, so the host and the transfers run beside them, and arithmetic hides memory traffic.
  // Otherwise one core does all of those in turn.
  bool is_asynchronous;
  // The devices of a process can read each other's results at no cost.
  bool shares_memory;
  // The longest row of a fused op that cares where rows end, and of one that reduces both rows and columns.
  int64_t max_row_width;
  int64_t max_resident_width;
  // How many bytes of results may be made early, so that their ops share a launch. With 0, none do.
  int64_t batch_bytes;
  // A convolution copies its tensors into a layout of its own.
  bool convolution_copies;
  // A norm keeps its statistics in the dtype in which it adds up, and not in its parameters'.
  bool widens_statistics;
  // How far one device usually is behind another, in seconds.
  double lag;
  // The fast kernels for 16-bit matmuls need each row to have a multiple of this many elements.
  int64_t matmul_unit = 1;
  // The host has memory of its own, to which a device can offload.
  bool offloads = false;
  // Attention has a fused kernel for dropout, whose random numbers depend on how its tensors are split.
  bool fuses_attention_dropout = false;
  // A matmul keeps its speed on a tile in time with this many rows, and this many bytes in its result.
  int64_t tile_rows = 1;
  int64_t tile_bytes = 1;
  // The allocator gives whole blocks, and kernels keep this much for themselves from step to step.
  int64_t block_bytes = 1;
  int64_t scratch_bytes = 0;
};

extern const Platform kCpu;
extern const Platform kCuda;

// Rates are those that large operations reach, a second and a device.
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
  const Platform* platform = &kCpu;
  // A device's share of the host's memory, and the bytes a second that go each way between the two.
  int64_t host_memory_bytes = 0;
  double host_bandwidth = 1;
};

struct Target {
  // Round rates for the platform, and no measured ones, so that every process and every run makes one schedule.
  Cluster cluster;
  // What is sent to other processes may wait for this many bytes to travel with.
  int64_t bucket_bytes = 0;
  // The digit of a device's id along which devices share their memory.
  Axes shared_memory{};

  explicit Target(const Platform& platform = kCpu, int64_t devices_per_process = 1, int64_t processes = 1);
  // With one process on each host.
  explicit Target(const Cluster& of)
      : Target(*of.platform, of.devices_per_host, ceil_div(of.devices, of.devices_per_host)) {}

  const Platform& platform() const { return *cluster.platform; }
};

}  // namespace plait
