// Giving tensors shardings, and looking at the ones they have.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "sharding/mesh.h"

namespace plait {

// Refuses a tensor that is not on the device, in the name of `caller`.
void check_on_device(const at::Tensor& tensor, const std::string& caller);

// `parameter` tells a model's weight from data: an axis that splits data's first dimension is a data axis.
void mark_sharding(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec, bool parameter);
at::Tensor mark_sharding_with_gradients(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                                        bool parameter);
void clear_sharding(const at::Tensor& tensor);
bool is_annotated(const at::Tensor& tensor);
// False until something is written to the tensor's storage, or it is read.
bool has_content(const at::Tensor& tensor);

// Marks a weight with `spec`, and splits it over those of `fsdp_axes` that the spec leaves free: on its largest
// dimension that is still whole, or if there is none, further on its largest. A `stage` is an index on `pp`.
void shard_parameter(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                     const std::vector<AxisRef>& fsdp_axes, std::optional<int64_t> stage = std::nullopt);

// Gives a new tensor which, like its gradient, has its leading dimensions split at least as `leading` says, and
// which moves to `stage` if it is on another. All of those axes but `tp` are data axes.
at::Tensor with_hint(const at::Tensor& tensor, const Mesh& mesh, PartitionSpec leading,
                     std::optional<int64_t> stage);
// Splits the leading dimensions of data as `leading` says, unless it is annotated. What is computed may be split
// further by propagation.
void shard_batch(const at::Tensor& tensor, const Mesh& mesh, PartitionSpec leading);

// The annotation, or what propagation chose once the tensor is computed. It runs nothing. A dimension whose tiles
// are not ranges, as after merging two split dimensions, is reported as ranges over the same axes.
std::optional<Sharding> sharding_of(const at::Tensor& tensor);

struct LocalShard {
  at::Tensor data;
  std::vector<Range> indices;
  int64_t device;
  int64_t replica_id;
};

enum class ShardData : uint8_t { all, first_replicas, none };

// Without data for the shards that are not asked for.
std::vector<LocalShard> local_shards(const at::Tensor& tensor, ShardData wanted = ShardData::all);
at::Tensor from_local_shards(const std::vector<at::Tensor>& shards, const Mesh& mesh, const PartitionSpec& spec,
                             const Shape& shape);
// Gives a tensor new elements, from CPU tensors that fill the boxes of its `local_shards`.
void write_local_shards(const at::Tensor& tensor, const std::vector<at::Tensor>& shards);
// The batch of which each process brings the rows that its devices hold.
at::Tensor from_minibatch(const at::Tensor& rows, const Mesh& mesh, const PartitionSpec& spec);

}  // namespace plait
