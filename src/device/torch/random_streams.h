#pragma once

// In per-device code, devices with different shards draw different random numbers, and replicas draw the same.

#include <ATen/core/Tensor.h>

#include "device/record/variation.h"
#include "device/torch/generator.h"

namespace plait {

// These need the engine's mutex.
// How the shards that a tensor comes from vary.
Variation shards_behind(const at::Tensor& tensor);
// Which devices are to fill the tensor with the same numbers.
Variation streams_for(const at::Tensor& tensor, RandomCall call);

// Within the body of a shard_map, on this thread: how its arguments vary. A draw that comes from no tensor, such as
// torch.rand's, follows that. Gives what was set before.
std::optional<Variation> exchange_region(std::optional<Variation> arguments);

}  // namespace plait
