#include "compiler/lower/fusion/recompute.h"

#include <algorithm>
#include <set>

namespace plait {
namespace {

constexpr size_t kMaxNodesForAValue = 16;
constexpr size_t kMaxNodesForAGroup = 24;

class Recomputer {
 public:
  Recomputer(const Graph& program, const std::vector<Launch>& launches)
      : flow_(program),
        is_stored_(program.values.size()),
        group_of_(program.nodes.size(), -1),
        out_(program.without_nodes()) {
    for (const ValueId id : program.inputs) is_stored_[id] = true;
    for (const Launch& launch : launches) {
      for (const ValueId id : launch.node.results) is_stored_[id] = true;
      for (const int n : launch.members) group_of_[n] = static_cast<int>(groups_.size());
      if (!launch.members.empty()) groups_.push_back(choose(launch));
    }
  }

  Graph run() {
    for (int n = 0; n < std::ssize(group_of_); ++n) {
      Node node = flow_.node(n);
      for (int i = 0; group_of_[n] >= 0 && i < std::ssize(node.operands); ++i) {
        if (flow_.reads(n, i)) node.operands[i] = own_copy(groups_[group_of_[n]], node.operands[i]);
      }
      out_.nodes.push_back(std::move(node));
    }
    return std::move(out_);
  }

 private:
  struct Group {
    // What it works out for itself, and its copies of those and of their views.
    std::set<ValueId> recomputed;
    std::map<ValueId, ValueId> copies{};
  };
  struct Chain {
    int64_t elements;
    std::set<ValueId> recomputed{};
    std::set<ValueId> loaded{};
  };

  int64_t elements_of(ValueId id) const { return product(flow_.program.type(id).shape); }

  // Random numbers cost more to draw than to read.
  bool is_cheap(int n, const Stage& stage) const {
    return flow_.has_role(n, Fusible::Role::pointwise) && !flow_.about(n).even_alone &&
           stage_of(flow_.program, flow_.node(n)) == stage;
  }

  // Goes back from the value to what is stored anyway.
  void trace(ValueId id, const Stage& stage, const Group& group, Chain& chain) const {
    if (!chain.recomputed.insert(id).second || chain.recomputed.size() > kMaxNodesForAValue) return;
    for (const ValueId operand : flow_.node(flow_.producers[id]).operands) {
      const ValueId root = flow_.root_of(operand, /*in_a_body=*/true);
      const int producer = flow_.producers[root];
      if (group.recomputed.contains(root) ||
          flow_.has_role(flow_.producers[flow_.root_of(root)], Fusible::Role::constant))
        continue;
      if (!is_stored_[root] && is_cheap(producer, stage) && elements_of(root) == chain.elements) {
        trace(root, stage, group, chain);
      } else {
        chain.loaded.insert(flow_.root_of(root));
      }
    }
  }

  Group choose(const Launch& launch) const {
    const Stage& stage = stage_of(flow_.program, launch.node);
    std::set<ValueId> loaded;
    std::map<int, ValueId> candidates;
    for (size_t i = 0; i < launch.node.operands.size(); ++i) {
      const ValueId id = flow_.root_of(launch.node.operands[i], /*in_a_body=*/true);
      loaded.insert(flow_.root_of(id));
      if (launch.is_full[i] && flow_.program.type(id).rank() > 0 && is_cheap(flow_.producers[id], stage))
        candidates[flow_.producers[id]] = id;
    }
    Group group;
    for (const auto& [producer, id] : candidates) {
      const std::vector<int> readers = flow_.readers_of(id);
      if (readers.back() == std::ssize(group_of_)) continue;
      Chain chain{elements_of(id)};
      trace(id, stage, group, chain);
      int64_t bytes = 0;
      int64_t kept_longer = 0;
      for (const ValueId other : chain.loaded) {
        if (elements_of(other) * 8 <= chain.elements || loaded.contains(other)) continue;
        const int64_t added = flow_.bytes(other) * (is_stored_[other] ? 1 : 2);
        bytes += added;
        kept_longer += flow_.readers_of(other).back() < launch.members[0] ? added : 0;
      }
      const bool is_spared = std::ranges::all_of(readers, [&](int reader) { return flow_.computes(reader); });
      // A value that is stored for this group alone costs its store as well as its load.
      const bool is_for_this_group =
          is_spared && std::ranges::all_of(readers, [&, maker = producer](int reader) {
            return group_of_[reader] == group_of_[maker] || group_of_[reader] == group_of_[launch.members[0]];
          });
      const bool pays = bytes <= (is_spared ? flow_.bytes(id) : 0) ||
                        (is_for_this_group && bytes < 2 * flow_.bytes(id) && kept_longer <= flow_.bytes(id));
      if (!pays || chain.recomputed.size() > kMaxNodesForAValue ||
          group.recomputed.size() + chain.recomputed.size() > kMaxNodesForAGroup)
        continue;
      group.recomputed.merge(chain.recomputed);
      loaded.merge(chain.loaded);
    }
    return group;
  }

  ValueId own_copy(Group& group, ValueId id) {
    if (!group.recomputed.contains(flow_.root_of(id, /*in_a_body=*/true))) return id;
    if (const auto known = group.copies.find(id); known != group.copies.end()) return known->second;
    Node node = flow_.node(flow_.producers[id]);
    for (ValueId& operand : node.operands) operand = own_copy(group, operand);
    node.results = {out_.add_value(flow_.program.values[id])};
    node.updates_parameter = false;
    return group.copies[id] = out_.nodes.emplace_back(std::move(node)).results[0];
  }

  const Dataflow flow_;
  std::vector<bool> is_stored_;
  std::vector<int> group_of_;
  std::vector<Group> groups_;
  Graph out_;
};

}  // namespace

Graph recompute_cheap_values(const Graph& program, const std::vector<Launch>& launches) {
  return Recomputer(program, launches).run();
}

}  // namespace plait
