#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <memory>
#include <vector>

#include "ir/graph.h"

namespace plait {

// A value on the devices. It exists from the launch of the execution that makes it.
struct Buffer {
  TensorType type;
  PlacementPtr placement;
  // By device. Each device's thread writes its own; the host may read them once `execution` has finished.
  std::vector<at::Tensor> shards;
  uint64_t execution = 0;
  // Set if that execution failed too late to be undone.
  std::exception_ptr error;

  // The whole tensor. It may be a device's own shard, so it must not be written to or kept.
  at::Tensor assemble() const;
};

using BufferPtr = std::shared_ptr<Buffer>;

}  // namespace plait
