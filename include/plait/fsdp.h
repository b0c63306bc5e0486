// Fully sharded data parallelism.
#pragma once

#include <utility>

#include "plait/nested.h"
#include "plait/sharding.h"

namespace plait {

// The axes that split a batch: `extra_data_axis`, and then `fsdp`. Refuses a mesh that lacks them.
AxisList fsdp_data_axes(const Mesh& mesh, const AxisList& extra_data_axis);
// Splits each parameter that has no annotation on its largest dimension, over the axis `fsdp`.
void shard_parameters(const std::vector<at::Tensor>& parameters, const Mesh& mesh);
// Splits the rows of a batch's unannotated tensors over `leading[0]`, and their sequences over `leading[1]` if
// there is one. Those that are not on the device, or that broadcast over the batch, stay as they are.
void shard_batch(const std::vector<at::Tensor>& batch, const Mesh& mesh, const PartitionSpec& leading);

// Moves a module to the device, and splits its parameters and batches over the mesh's axis `fsdp`. A parameter is
// gathered for each use and freed after it. Wrap a model once, at its root, before making its optimizer.
//
// `Holder` points to a torch::nn::Module: it is a module holder, such as torch::nn::Sequential, or a shared_ptr.
// `->` reaches the module, so the names of its parameters stay as they were.
template <typename Holder>
class SpmdFullyShardedDataParallel {
 public:
  // `extra_data_axis` splits the batch too, and the parameters are replicated over it.
  SpmdFullyShardedDataParallel(Holder module, Mesh mesh, const AxisList& extra_data_axis = {})
      : module_(std::move(module)), mesh_(std::move(mesh)), rows_{fsdp_data_axes(mesh_, extra_data_axis)} {
    module_->to(device());
    shard_parameters(module_->parameters(), mesh_);
  }

  // Calls the module, with its unannotated inputs and outputs split on dimension 0 over the data axes.
  template <typename... Arguments>
  auto forward(Arguments&&... arguments) {
    shard_batch(tensors_in(arguments...), mesh_, rows_);
    auto output = module_->forward(std::forward<Arguments>(arguments)...);
    shard_batch(tensors_in(output), mesh_, rows_);
    return output;
  }

  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) {
    return forward(std::forward<Arguments>(arguments)...);
  }

  Holder& module() { return module_; }
  Holder& operator->() { return module_; }

 private:
  Holder module_;
  Mesh mesh_;
  PartitionSpec rows_;
};

}  // namespace plait
