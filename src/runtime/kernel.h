// A node's code on one device.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <string>
#include <unordered_map>

#include "compiler/ops/op.h"
#include "runtime/dtype.h"
#include "runtime/stream.h"

namespace plait {

class Backend;

using Tensors = c10::SmallVector<at::Tensor, 6>;

// Puts back into a tensor what a kernel has overwritten.
using Restore = std::function<void(const at::Tensor&)>;

// One run of one node on one device. Shards may have any strides. Those that the op writes to are its own.
struct Frame {
  const Graph& program;
  const Node& node;
  // With the digits of the node's tile in time.
  int64_t device;
  const Backend& backend;
  Stream& stream;
  const std::vector<Shape>& result_shapes;
  // The node's lifted arguments: numbers, or CPU tensors without dimensions.
  const c10::IValue* scalars;
  Tensors operands;
  Tensors results;
  // For a node that `can_be_undone`, unless it is null: the kernel sets this before it writes to its first operand.
  Restore* restore = nullptr;

  const Value& operand_value(int index) const { return program.values[node.operands[index]]; }
  const Value& result_value(int index = 0) const { return program.values[node.results[index]]; }
  c10::ScalarType result_dtype(int index = 0) const { return to_torch(result_value(index).type.dtype); }
  at::Tensor new_result(int index = 0) const;
  // The global indices that this device has along one dimension of a value.
  std::vector<Range> ranges(const Value& value, int64_t dim) const;
  // The same as a tensor.
  at::Tensor indices(const Value& value, int64_t dim) const;
  // The seed of the node's random numbers on this device.
  int64_t seed() const;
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

// plait's kernels that are written in ATen's ops, and so serve every back end.
KernelTable common_kernels();
// Null if the table has none for the node.
Kernel find_kernel(const KernelTable& table, const Graph& program, const Node& node);

// The files of kernels/.
c10::OperatorHandle aten_op(const Call& call);
// Most ops are given contiguous operands, or with `takes_channels_last` images that lie so.
Kernel aten_kernel(const Node& node, bool takes_channels_last = false);
void add_view_kernels(KernelTable& table);
void add_factory_kernels(KernelTable& table);
void add_lookup_kernels(KernelTable& table);
void add_vocabulary_kernels(KernelTable& table);
void add_reduction_kernels(KernelTable& table);
void add_grouped_mm_kernels(KernelTable& table);
void add_attention_kernels(KernelTable& table);
void add_ring_kernels(KernelTable& table);
// For an mm or a bmm with 16-bit operands and a float32 result. Null for any other node.
Kernel wide_matmul(const Graph& program, const Node& node);
void grouped_mm_by_loop(Frame& frame);
// The tensor of a grouped matmul whose first dimension is the groups.
const Value& grouped_by(const Frame& frame);

// A maker for a kernel that needs no preparation.
inline KernelMaker always(const Kernel& kernel) {
  return [=](const Graph& /*program*/, const Node& /*node*/) { return kernel; };
}

}  // namespace plait
