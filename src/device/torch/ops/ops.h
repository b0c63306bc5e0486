// The ATen ops that the device does not simply record as they are.
#pragma once

#include <torch/library.h>

#include <string>
#include <unordered_set>

namespace plait {

// Remembers which ops have a kernel, so that the general one is not registered over it.
class OpRegistry {
 public:
  explicit OpRegistry(torch::Library& library) : library_(library) {}

  template <typename Kernel>
  void add(const std::string& op, Kernel&& kernel) {
    names_.insert("aten::" + op);
    library_.impl(op.c_str(), std::forward<Kernel>(kernel));
  }

  bool has(const std::string& full_name) const { return names_.contains(full_name); }

 private:
  torch::Library& library_;
  std::unordered_set<std::string> names_;
};

void add_storage_ops(OpRegistry& registry);
void add_content_ops(OpRegistry& registry);
void add_random_ops(OpRegistry& registry);
void add_composite_ops(OpRegistry& registry);
void add_attention_ops(OpRegistry& registry);
// These are differentiated through the ops that they call, so they are also registered for autograd.
void add_recurrent_ops(OpRegistry& registry);
void add_embedding_bag_ops(OpRegistry& registry);
void add_autocast_ops(torch::Library& library);
void add_collectives(torch::Library& library);

}  // namespace plait
