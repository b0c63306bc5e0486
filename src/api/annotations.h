// What the Python package and this layer need of annotations, beyond plait/sharding.h and plait/fsdp.h.
#pragma once

#include "plait/sharding.h"

namespace plait {

// Refuses a tensor that is not on the device, in the name of `caller`.
void check_on_device(const at::Tensor& tensor, const std::string& caller);

bool is_annotated(const at::Tensor& tensor);
// False until something is written to the tensor's storage, or it is read.
bool has_content(const at::Tensor& tensor);

// Marks a weight with `spec`, and splits it over those of `fsdp_axes` that the spec leaves free: on its largest
// dimension that is still whole, or if there is none, further on its largest. A `stage` is an index on `pp`.
void shard_parameter(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                     const std::vector<AxisRef>& fsdp_axes, std::optional<int64_t> stage = std::nullopt);

// By shape, which of a batch's tensors `shard_batch` splits. Positions and masks may broadcast over the batch.
std::vector<bool> have_own_rows(const std::vector<Shape>& batch);

// From now on an activation, like its gradient, has its rows and its sequence split at least as `leading` says (see
// `shard_batch`). All of those axes but `tp` are data axes. Each moves to its stage if it is on another. It stays
// the same tensor, so a model may write to it or keep it as it likes.
void hint(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& leading, std::optional<int64_t> stage,
          std::optional<int64_t> gradient_stage);
// The same as a function, for a compiled graph.
at::Tensor with_hint(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& leading,
                     std::optional<int64_t> stage);

// Gives a tensor new elements, from CPU tensors that fill the boxes of its `local_shards`.
void write_local_shards(const at::Tensor& tensor, const std::vector<at::Tensor>& shards);
// The batch of which each process brings the rows that its devices hold.
at::Tensor from_minibatch(const at::Tensor& rows, const Mesh& mesh, const PartitionSpec& spec);

}  // namespace plait
