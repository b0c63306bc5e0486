#include "compiler/spmd/separate.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <ranges>
#include <set>

#include "compiler/spmd/simplify.h"
#include "ir/ops.h"

namespace plait {
namespace {

// A gathered weight serves again while it is among this many last used. A loop over chunks, whose length differs
// between processes, then gathers once, and a layer's weights are gathered again for backward.
constexpr size_t kWeightsInUse = 4;

class Separator {
 public:
  Separator(Graph graph, const Axes& process_axes) : graph_(std::move(graph)), facts_(graph_.values.size()) {
    graph_.process_axes = process_axes;
  }

  Separated run() {
    follow_split_values();
    mark_per_process_nodes();
    for (Node& node : std::exchange(graph_.nodes, {})) add(std::move(node));
    emit_waiting();
    return {std::move(graph_), std::move(witnesses_)};
  }

 private:
  struct Facts {
    // It is split over the processes, or is made of such values.
    bool spread = false;
    bool constant = false;
    // If it is a split value, or a cast or transpose of one: the first value that is just that.
    ValueId form = -1;
    Witness source;
    bool common = false;
    bool has_common_user = false;
    bool has_per_process_user = false;
    // The recorded op in which it first meets data.
    int first_use = std::numeric_limits<int>::max();
  };

  bool is_split(ValueId id) const {
    const Value& value = graph_.values[id];
    return value.per_device ||
           (value.constraint && !independent(value.constraint->sharding.axes(), graph_.process_axes));
  }

  bool any(const std::vector<ValueId>& ids, bool Facts::* fact) const {
    return std::ranges::any_of(ids, [&](ValueId id) { return facts_[id].*fact; });
  }

  bool all(const std::vector<ValueId>& ids, bool Facts::* fact) const {
    return std::ranges::all_of(ids, [&](ValueId id) { return facts_[id].*fact; });
  }

  // A constant may be a batch, unless it only fills in for the elements of a spread value, as `zeros_like` does.
  bool is_made_of_spread_values(const Node& node) const {
    if (!any(node.operands, &Facts::spread)) return false;
    if (all(node.operands, &Facts::spread)) return true;
    return node.call->pointwise && std::ranges::all_of(node.operands, [&](ValueId id) {
             return facts_[id].spread ? graph_.type(id).shape == graph_.type(node.results[0]).shape
                                      : facts_[id].constant;
           });
  }

  bool gives_split_value(const Node& node) const {
    return std::ranges::any_of(node.results, [&](ValueId id) { return is_split(id); });
  }

  bool gives_form(const Node& node) const {
    return (node.is(ops::kConvert) || node.is(ops::kPermute)) && facts_[node.operands[0]].form >= 0;
  }

  void follow_split_values() {
    for (int i = 0; i < std::ssize(graph_.inputs); ++i) {
      const ValueId id = graph_.inputs[i];
      if (is_split(id)) facts_[id] = {.spread = true, .form = id, .source = {.input = i}, .common = true};
    }
    std::map<std::tuple<ValueId, const Call*, DType>, ValueId> forms;
    for (const Node& node : graph_.nodes) {
      if (gives_form(node)) {
        const ValueId id = node.results[0];
        Facts& facts = facts_[id] = facts_[node.operands[0]];
        facts.form = forms.try_emplace({facts.form, node.call.get(), graph_.type(id).dtype}, id).first->second;
        continue;
      }
      const bool constant = !node.is(ops::kRandom) && all(node.operands, &Facts::constant);
      const bool spread = is_made_of_spread_values(node);
      for (const ValueId id : node.results) {
        facts_[id] = {spread || is_split(id), constant, is_split(id) ? id : -1, {.origin = node.origin}};
      }
    }
  }

  void mark_per_process_nodes() {
    for (Node& node : graph_.nodes | std::views::reverse) {
      const bool casts_a_weight = node.is(ops::kConvert) && gives_form(node);
      const bool common = gives_split_value(node) || casts_a_weight || any(node.results, &Facts::has_common_user) ||
                          (any(node.results, &Facts::spread) && !any(node.results, &Facts::has_per_process_user));
      node.scope.per_process = !common;
      for (const ValueId id : node.results) facts_[id].common = common;
      for (const ValueId id : node.operands) {
        (reads_per_process(node) ? facts_[id].has_per_process_user : facts_[id].has_common_user) = true;
        facts_[id].first_use = std::min(facts_[id].first_use, first_use(node));
      }
    }
  }

  int first_use(const Node& node) const {
    if (!node.scope.per_process || !any(node.results, &Facts::spread)) return node.origin;
    return std::ranges::min(node.results | std::views::transform([&](ValueId id) { return facts_[id].first_use; }));
  }

  static bool reads_per_process(const Node& node) { return node.scope.per_process || node.is(ops::kSumProcesses); }

  ValueId add_gather(ValueId id, const Node& user) {
    const ValueId result = graph_.add_value({.type = graph_.type(id), .parameter = graph_.values[id].parameter});
    graph_.nodes.emplace_back(node_for(user, to_process_, {id}, {result})).scope.per_process = false;
    if (facts_[id].form >= 0) witnesses_.emplace_back(facts_[id].source).user = first_use(user);
    return result;
  }

  ValueId gathered(ValueId id, const Node& user) {
    const ValueId form = facts_[id].form;
    if (form < 0) {
      const auto known = copies_.find(id);
      return known != copies_.end() ? known->second : copies_[id] = add_gather(id, user);
    }
    if (std::erase(in_use_, form) == 0) copies_[form] = add_gather(id, user);
    in_use_.push_back(form);
    if (in_use_.size() > kWeightsInUse) in_use_.pop_front();
    return copies_[form];
  }

  // A linear layer records addmm(bias, x, weight) for some shapes, and for others mm and then add. To hide that, a
  // node's matrices are gathered before its vectors, and the sum of a vector's gradient waits for the next
  // matrix's.
  void add(Node node) {
    const auto is_vector = [&](ValueId id) { return graph_.type(id).rank() <= 1; };
    const bool follows =
        std::ranges::any_of(node.operands, [&](ValueId id) { return waiting_values_.contains(id); });
    if (follows || node.is(ops::kSumProcesses)) {
      if (node.scope.phase == Phase::backward && std::ranges::all_of(node.results, is_vector)) {
        waiting_values_.insert(node.results.begin(), node.results.end());
        waiting_.push_back(std::move(node));
        return;
      }
      emit_waiting();
    }
    emit(std::move(node));
  }

  void emit_waiting() {
    for (Node& node : std::exchange(waiting_, {})) emit(std::move(node));
    waiting_values_.clear();
  }

  void emit(Node node) {
    if (!node.scope.per_process && any(node.results, &Facts::spread) && !gives_form(node))
      witnesses_.push_back({.origin = node.origin, .user = node.origin});
    Shape slots = iota(node.operands.size());
    std::ranges::stable_partition(slots, [&](int64_t i) { return graph_.type(node.operands[i]).rank() > 1; });
    for (const int64_t i : slots) {
      if (ValueId& id = node.operands[i]; reads_per_process(node) && facts_[id].common) id = gathered(id, node);
    }
    graph_.nodes.push_back(std::move(node));
  }

  Graph graph_;
  // By value, for those of the graph as recorded.
  std::vector<Facts> facts_;
  std::map<ValueId, ValueId> copies_;
  std::deque<ValueId> in_use_;
  std::vector<Node> waiting_;
  std::set<ValueId> waiting_values_;
  std::vector<Witness> witnesses_;
  const CallPtr to_process_ = std::make_shared<Call>(ops::unary(ops::kToProcess));
};

}  // namespace

Separated separate_processes(Graph graph, const Axes& process_axes) {
  drop_dead_nodes(graph);
  return Separator(std::move(graph), process_axes).run();
}

}  // namespace plait
