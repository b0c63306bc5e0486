// Per-device code. A per-device tensor has one shape and a different value on each device. Its collectives are
// recorded like any op, so the order of the program is their order.
//
// Gradients treat the devices as separate computations whose losses add up: a replicated input's gradient is the
// sum of the devices', and each copy of a replicated result gets an equal share of its gradient.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "sharding/groups.h"
#include "sharding/mesh.h"

namespace plait {

bool is_per_device(const at::Tensor& tensor);

at::Tensor to_per_device(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                         const std::string& caller);
// Devices that differ only on axes that the spec omits are trusted to have the same value.
at::Tensor from_per_device(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                           const std::optional<Shape>& full_shape, const std::string& caller);

// `reduction` is "sum", "mul", "min", "max", "and" or "or". Dimensions may be negative.
at::Tensor all_gather(const at::Tensor& value, int64_t dim, const Groups& groups);
at::Tensor all_reduce(const std::string& reduction, const at::Tensor& value, double scale, const Groups& groups);
at::Tensor reduce_scatter(const std::string& reduction, const at::Tensor& value, double scale, int64_t dim,
                          int64_t shard_count, const Groups& groups);
at::Tensor all_to_all(const at::Tensor& value, int64_t split_dim, int64_t concat_dim, int64_t split_count,
                      const Groups& groups);
// Pairs of source and target. A device that is no target gets zeros.
at::Tensor collective_permute(const at::Tensor& value, const std::vector<std::pair<int64_t, int64_t>>& pairs);
at::Tensor axis_index(const Mesh& mesh, const std::vector<AxisRef>& axes);

}  // namespace plait
