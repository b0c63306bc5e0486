// A node's code on one device.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <unordered_map>

#include "compiler/op.h"
#include "runtime/dtype.h"

namespace plait {

using Tensors = c10::SmallVector<at::Tensor, 6>;

// One run of one node on one device. Shards may have any strides. Those that the op writes to are its own.
struct Frame {
  const Graph& program;
  const Node& node;
  int64_t device;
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
Kernel make_kernel(const Graph& program, const Node& node);

// The files of kernels/.
Kernel aten_kernel(const Graph& program, const Node& node);
void add_view_kernels(KernelTable& table);
void add_factory_kernels(KernelTable& table);
void add_fused_kernels(KernelTable& table);
void add_random_kernels(KernelTable& table);
void add_vocabulary_kernels(KernelTable& table);
void add_product_kernels(KernelTable& table);

// A maker for a kernel that needs no preparation.
inline KernelMaker always(const Kernel& kernel) {
  return [=](const Graph& /*program*/, const Node& /*node*/) { return kernel; };
}

}  // namespace plait
