#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include "ir/graph.h"

namespace plait {

// A value on the devices. It exists from the launch of the execution that makes it.
struct Buffer {
  TensorType type;
  ConstraintPtr constraint;
  // By device, the local ones alone. Each device's thread writes its own;
  // the host may read them once `execution` has finished.
  std::vector<at::Tensor> shards;
  uint64_t execution = 0;
  // Set if that execution failed too late to be undone.
  std::exception_ptr error;

  // With several processes: what they all call it, once it has been part of a launch. If this process brought
  // the shards itself, their hashes.
  int64_t number = 0;
  Key shard_hashes{};
  // It has been offloaded. Only the launcher reads and changes this.
  bool on_host = false;

  // For the host's threads, since the launcher may move a shard between its device and the host.
  at::Tensor shard(int64_t device) const;
  void replace_shard(int64_t device, at::Tensor moved);

  // The whole tensor on the CPU, as `device` would gather it. `fetch` gives the shards that are not here. The
  // result may be a device's own shard, so it must not be written to.
  at::Tensor assemble(int64_t device = 0, const std::function<at::Tensor(int64_t)>& fetch = nullptr) const;
};

using BufferPtr = std::shared_ptr<Buffer>;

}  // namespace plait
