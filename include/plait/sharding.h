// Annotating tensors, and looking at their shards.
#pragma once

#include <ATen/core/Tensor.h>

#include "plait/mesh.h"

namespace plait {

// Annotates a tensor on the device, and returns it. Marking it again reshards it. The spec has one entry a
// dimension, as in {"dp", {}, {"x", "y"}}.
//
// `parameter` tells a model's weight from data, since an axis that splits data's first dimension is a data axis. By
// default, a leaf that requires a gradient is a weight, and so is a view of one.
at::Tensor mark_sharding(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                         std::optional<bool> parameter = std::nullopt);
// Gives a new tensor with this sharding, and gives the gradient that flows back through it the same.
at::Tensor mark_sharding_with_gradients(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                                        std::optional<bool> parameter = std::nullopt);
// Removes the annotation. Data that was split becomes replicated.
void clear_sharding(const at::Tensor& tensor);

// The annotation, or what propagation chose once the tensor is computed. It runs nothing. A dimension whose tiles
// are not ranges, as after merging two split dimensions, is reported as ranges over the same axes.
std::optional<Sharding> sharding_of(const at::Tensor& tensor);
// XLA's form, such as "{devices=[2,2]0,1,2,3}".
std::string to_hlo(const Sharding& sharding);

// One device's part of a tensor.
struct LocalShard {
  // A CPU copy, without padding.
  at::Tensor data;
  // Where it lies in the whole tensor, one range a dimension.
  std::vector<Range> indices;
  int64_t device;
  // Numbers the devices that hold the same part, from 0.
  int64_t replica_id;
};

enum class ShardData : uint8_t { all, first_replicas, none };

// This process's shards, in the order of their devices' ids. Those that are not `wanted` have no data.
std::vector<LocalShard> local_shards(const at::Tensor& tensor, ShardData wanted = ShardData::all);
// The inverse, from one tensor a local device.
at::Tensor from_local_shards(const std::vector<at::Tensor>& shards, const Mesh& mesh, const PartitionSpec& spec,
                             const Shape& shape);

// A mesh and a spec, for `MpDeviceLoader` to give to batches.
struct ShardingSpec {
  Mesh mesh;
  PartitionSpec partition_spec;
  // Whether each process brings only the rows of the batch that its devices hold.
  bool minibatch = false;

  bool can_apply(const at::Tensor& tensor) const { return tensor.dim() == std::ssize(partition_spec); }
  // Moves a tensor to the device, if it is not there, and annotates it.
  at::Tensor apply(const at::Tensor& tensor) const;
};

}  // namespace plait
