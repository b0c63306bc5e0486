#include "compiler/lower/fusion/grouping.h"

#include <algorithm>

#include "ir/ops.h"

namespace plait {
namespace {

// Bounds the recursion over a long unrolled loop.
constexpr int kMaxDepthHeldBack = 40;

class Grouper {
 public:
  Grouper(const Graph& program, const Platform& platform)
      : flow_(program), platform_(platform), launched_(program.nodes.size()), depth_(program.nodes.size()) {}

  std::vector<Launch> run() {
    for (at_ = 0; at_ < std::ssize(launched_); ++at_) {
      if (!launched_[at_] && !may_wait(at_)) launch(at_);
    }
    for (const ValueId output : flow_.program.outputs) demand(output);
    return std::move(out_);
  }

 private:
  bool is_near(int n) const { return flow_.kernels[n] - flow_.kernels[at_] <= kNearKernels; }

  bool may_wait(int n) {
    const Node& node = flow_.node(n);
    int depth = 0;
    for (const ValueId operand : node.operands) {
      const int producer = flow_.producers[operand];
      if (producer >= 0 && !launched_[producer]) depth = std::max(depth, depth_[producer]);
    }
    depth_[n] = depth + (flow_.computes(n) || depth > 0 ? 1 : 0);
    if (depth_[n] >= kMaxDepthHeldBack) return false;
    // A view of a finished tensor runs in its place.
    if (flow_.is_a_view[n])
      return depth > 0 || flow_.has_role(flow_.producers[flow_.root_of(node.results[0])], Fusible::Role::constant);
    if (!flow_.computes(n)) return flow_.has_role(n, Fusible::Role::constant);
    // While a cast that widens waits, as a weight's gradient does for its update, it takes less memory.
    if (node.is(ops::kConvert) && depth == 0 && flow_.bytes(node.operands[0]) < flow_.bytes(node.results[0]))
      return true;
    const auto next_reader_may_join = [&](ValueId id) {
      const std::vector<int> readers = flow_.readers_of(id);
      return !readers.empty() && flow_.computes(readers[0]) && is_near(readers[0]);
    };
    return std::ranges::any_of(node.results, next_reader_may_join);
  }

  void demand(ValueId id) {
    if (const int n = flow_.producers[id]; n >= 0 && !launched_[n]) launch(n);
  }

  void launch(int n) {
    if (!flow_.computes(n)) {
      for (const ValueId operand : flow_.node(n).operands) demand(operand);
      launched_[n] = true;
      out_.push_back({flow_.node(n)});
    }
    while (!launched_[n]) {
      FusionGroup group(flow_, platform_, launched_, n);
      if (const ValueId obstacle = group.grow_backward(); obstacle >= 0) {
        demand(obstacle);
        continue;
      }
      // An update that ran early would bring the commit point with it.
      group.grow_forward([&](int other) {
        return flow_.node(other).updates_parameter ? flow_.kernels[other] <= flow_.kernels[at_] : is_near(other);
      });
      add(group.write());
    }
  }

  // All that the group loads exists, but views of it may still be held back.
  void add(Launch fused) {
    for (const int n : fused.members) launched_[n] = true;
    for (const ValueId operand : fused.node.operands) demand(operand);
    for (size_t i = 0; fused.is_plain && i < flow_.node(fused.members[0]).operands.size(); ++i)
      demand(flow_.node(fused.members[0]).operands[i]);
    if (!fused.node.results.empty()) out_.push_back(std::move(fused));
  }

  const Dataflow flow_;
  const Platform& platform_;
  std::vector<bool> launched_;
  // By node that is held back: the longest chain of such nodes that ends in it.
  std::vector<int> depth_;
  std::vector<Launch> out_;
  int at_ = 0;
};

}  // namespace

std::vector<Launch> group_nodes(const Graph& program, const Platform& platform) {
  return Grouper(program, platform).run();
}

}  // namespace plait
