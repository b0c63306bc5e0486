// A node's code on one device.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <unordered_map>

#include "compiler/ops/op.h"
#include "runtime/dtype.h"

namespace plait {

using Tensors = c10::SmallVector<at::Tensor, 6>;

// One run of one node on one device. Shards may have any strides. Those that the op writes to are its own.
struct Frame {
  const Graph& program;
  const Node& node;
  int64_t device;
  // Where its tensors are.
  c10::Device place;
  const std::vector<Shape>& result_shapes;
  // The node's lifted arguments: numbers, or CPU tensors without dimensions.
  const c10::IValue* scalars;
  Tensors operands;
  Tensors results;

  const Value& operand_value(int index) const { return program.values[node.operands[index]]; }
  const Value& result_value(int index = 0) const { return program.values[node.results[index]]; }
  c10::ScalarType result_dtype(int index = 0) const { return to_torch(result_value(index).type.dtype); }
  at::Tensor new_result(int index = 0) const;
  // The global indices that this device has along one dimension of a value.
  std::vector<Range> ranges(const Value& value, int64_t dim) const;
  // The same as a tensor.
  at::Tensor indices(const Value& value, int64_t dim) const;
  // An argument that is a tensor, or an undefined one.
  at::Tensor named(std::string_view name) const;
  // An argument that is a number, lifted or not.
  c10::IValue number(const Attribute& attribute) const;
};

// Values never change, so a kernel may write to a tensor only if it holds the last reference to its memory.
bool is_own(const at::Tensor& tensor);

// Called by every device's thread at once.
using Kernel = std::function<void(Frame&)>;
// May give no kernel, and so leave the node to ATen.
using KernelMaker = std::function<Kernel(const Graph&, const Node&)>;
// By op family.
using KernelTable = std::unordered_map<std::string, KernelMaker>;

// For any node that needs no other device.
Kernel make_kernel(const Graph& program, const Node& node, bool for_gpu);

// The files of kernels/.
// With `for_gpu`, an op that has no kernel there runs on the CPU.
Kernel aten_kernel(const Node& node, bool for_gpu = false);
void add_view_kernels(KernelTable& table);
void add_factory_kernels(KernelTable& table);
void add_fused_kernels(KernelTable& table);
void add_random_kernels(KernelTable& table);
void add_vocabulary_kernels(KernelTable& table);
void add_matmul_kernels(KernelTable& table);
void add_attention_kernels(KernelTable& table);
void add_ring_kernels(KernelTable& table);
void random_on_gpu(Frame& frame, const std::string& distribution);
// The kernel, after a check of any data that would make a GPU assert.
Kernel guarded_for_gpu(Kernel kernel, const Op& op);
// The kernel, on copies of the operands if they are on a GPU.
Kernel on_cpu(Kernel kernel);

// A maker for a kernel that needs no preparation.
inline KernelMaker always(const Kernel& kernel) {
  return [=](const Graph& /*program*/, const Node& /*node*/) { return kernel; };
}

}  // namespace plait
