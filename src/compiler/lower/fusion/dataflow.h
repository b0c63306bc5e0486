// What the fusion passes ask of a program again and again.
#pragma once

#include "compiler/ops/op_info.h"

namespace plait {

// Ops fuse only if at most this many other kernels were recorded between them. Waiting for a later op keeps
// operands alive, and running it early makes results, so summed gradients must not wait for the next microbatch's.
inline constexpr int kNearKernels = 8;

// By node: the earlier ones that are bound by arithmetic, or that do more than a body could.
std::vector<int> kernels_before(const Graph& program);

struct Dataflow {
  explicit Dataflow(const Graph& of);

  const Node& node(int n) const { return program.nodes[n]; }
  int64_t bytes(ValueId id) const;
  bool has_role(int n, Fusible::Role role) const {
    return n >= 0 && fusibles[n].value_or(Fusible{}).role == role && fusibles[n];
  }
  // Whether a fusion group can have it as a member.
  bool computes(int n) const;
  const Fusible& about(int n) const;
  bool reads(int n, int operand) const;
  // The value that this is a view of. With `in_a_body`, only by way of views that a body can read through.
  ValueId root_of(ValueId id, bool in_a_body = false) const;
  // The nodes that read the value or a view of it, in order. An output counts as the node after the last.
  std::vector<int> readers_of(ValueId id) const;

  const Graph& program;
  std::vector<std::optional<Fusible>> fusibles;
  std::vector<std::vector<int>> users;
  // By value; -1 for an input.
  std::vector<int> producers;
  std::vector<bool> is_output;
  std::vector<bool> is_a_view;
  std::vector<int> kernels;
};

}  // namespace plait
