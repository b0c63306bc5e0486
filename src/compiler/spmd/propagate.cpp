#include "compiler/spmd/propagate.h"

#include <algorithm>
#include <unordered_map>

#include "compiler/ops/op_info.h"
#include "ir/ops.h"

namespace plait {
namespace {

enum class Priority : uint8_t { batch, parameters, rest };

class Propagator {
 public:
  explicit Propagator(const Graph& graph)
      : graph_(graph),
        neighbours_(users_of(graph)),
        weight_(weight_flags(graph)),
        constant_(graph.values.size()),
        gathered_(graph.values.size()),
        dirty_(graph.nodes.size()) {
    for (const Value& value : graph.values) out_.values.push_back(Sharding::replicated(value.type.rank()));
    for (const ValueId id : graph.inputs) {
      const Value& input = graph.values[id];
      constant_[id] = !input.parameter && !(input.constraint && input.constraint->sharding.is_tiled());
    }
    for (int n = 0; n < std::ssize(graph.nodes); ++n) add_node(n);
  }

  ShardingAssignment run() {
    for (const Priority priority : {Priority::batch, Priority::parameters, Priority::rest}) {
      const std::vector<ValueId> seeds = reveal(priority);
      std::vector<bool> reached(graph_.nodes.size());
      for (const ValueId seed : seeds) wake(seed);
      spread(/*full_only=*/true, reached);
      dirty_ = reached;
      spread(/*full_only=*/false, reached);
      if (priority == Priority::batch) {
        for (const Sharding& sharding : out_.values) out_.data_axes.push_back(sharding.tiled_axes());
      }
    }
    keep_tables_in_place();
    keep_constants_whole();
    return std::move(out_);
  }

 private:
  ValueId value_in(const Node& node, int slot) const {
    const auto operands = static_cast<int>(node.operands.size());
    return slot < operands ? node.operands[slot] : node.results[slot - operands];
  }

  void add_node(int n) {
    const Node& node = graph_.nodes[n];
    const bool of_constants =
        std::ranges::all_of(node.operands, [&](ValueId id) { return static_cast<bool>(constant_[id]); });
    bool per_device = node.is(ops::kFromPerDevice);
    for (const ValueId result : node.results) gathered_[result] = node.is(ops::kToProcess);
    for (const ValueId result : node.results) {
      neighbours_[result].push_back(n);
      constant_[result] = of_constants && !graph_.values[result].constraint;
      per_device |= graph_.values[result].per_device;
    }
    OpSharding& chosen = out_.ops.emplace_back();
    if (!per_device) chosen.rule = rule_of(node);
    if (chosen.rule) chosen.tilings.resize(chosen.rule->factors.size());

    // In a conflict a weight wins, and then the tensor that would cost most to move.
    std::vector<int>& order = slot_orders_.emplace_back();
    for (int slot = 0; slot < std::ssize(node.operands) + std::ssize(node.results); ++slot) {
      // A constant could only repeat what another of its users wants.
      if (slot >= std::ssize(node.operands) || !constant_[node.operands[slot]]) order.push_back(slot);
    }
    if (node.is(ops::kConstrain)) {
      order = is_closed(node.results[0]) ? std::vector{1} : std::vector{1, 0};
      return;
    }
    std::ranges::stable_sort(order, std::greater<>(), [&](int slot) {
      const ValueId id = value_in(node, slot);
      return std::pair{node.call->writes(slot) || weight_[id], graph_.type(id).bytes()};
    });
  }

  // The layers of a model repeat their calls, on the same types.
  std::shared_ptr<const Rule> rule_of(const Node& node) {
    const auto type = [&](ValueId id) -> const TensorType& { return graph_.type(id); };
    auto& [first, known] = rules_[node.call.get()];
    if (first == nullptr || !std::ranges::equal(node.operands, first->operands, {}, type, type) ||
        !std::ranges::equal(node.results, first->results, {}, type, type)) {
      const std::optional<Rule> rule = rule_for(Op(graph_, node));
      known = rule ? std::make_shared<Rule>(*rule) : nullptr;
      first = &node;
    }
    return known;
  }

  bool is_closed(ValueId id) const {
    const Value& value = graph_.values[id];
    return value.per_device || gathered_[id] || (value.constraint && !value.constraint->open);
  }

  // Shows the part of each constraint that belongs to this priority.
  std::vector<ValueId> reveal(Priority priority) {
    std::vector<ValueId> seeds;
    for (ValueId id = 0; id < std::ssize(graph_.values); ++id) {
      const Value& value = graph_.values[id];
      if (!value.constraint || (priority == Priority::parameters && !value.parameter)) continue;
      Sharding shown = value.constraint->sharding.reduced();
      if (priority == Priority::batch)
        shown = without(shown, without(shown.tiled_axes(), value.constraint->data_axes));
      if (shown == out_.values[id]) continue;
      if (is_closed(id)) {
        out_.values[id] = shown;
      } else {
        extend_value(id, shown);
      }
      seeds.push_back(id);
    }
    return seeds;
  }

  void wake(ValueId id) {
    for (const int n : neighbours_[id]) dirty_[n] = true;
  }

  // With `full_only`, an op listens only to tensors that have all its factors. Pointwise ops and reshapes
  // therefore settle before contractions, and a broadcast passes shardings backward before forward.
  void spread(bool full_only, std::vector<bool>& reached) {
    const auto count = static_cast<int>(graph_.nodes.size());
    for (bool busy = true; busy;) {
      busy = false;
      for (int step = 0; step < 2 * count; ++step) {
        const int n = step < count ? step : 2 * count - 1 - step;
        if (!dirty_[n]) continue;
        visit(n, full_only);
        dirty_[n] = false;
        reached[n] = busy = true;
      }
    }
  }

  void visit(int n, bool full_only) {
    const Node& node = graph_.nodes[n];
    OpSharding& chosen = out_.ops[n];
    if (node.is(ops::kToProcess)) {
      const Sharding own = without(out_.values[node.operands[0]], graph_.process_axes);
      if (std::exchange(out_.values[node.results[0]], own) != own) wake(node.results[0]);
    }
    if (!chosen.rule) return;
    const Rule& rule = *chosen.rule;
    bool changed = false;
    for (const int slot : slot_orders_[n]) {
      const Sharding& sharding = out_.values[value_in(node, slot)];
      if (!sharding.is_tiled() || (full_only && !has_every_factor(rule, slot))) continue;
      changed |= extend_op(chosen, slot, allowed(node, sharding));
    }
    if (!changed) return;
    for (int slot = 0; slot < std::ssize(rule.dims); ++slot) {
      const ValueId id = value_in(node, slot);
      if (!is_closed(id) && extend_value(id, rule.sharding_of(rule.dims[slot], chosen.tilings))) wake(id);
    }
  }

  // A node's operand may be on the host, where it is laid out for a common node too.
  const Sharding& allowed(const Node& node, const Sharding& sharding) {
    return node.scope.per_process ? scratch_ = without(sharding, graph_.process_axes) : sharding;
  }

  static bool has_every_factor(const Rule& rule, int slot) {
    for (int factor = 0; factor < std::ssize(rule.factors); ++factor) {
      const Factor& about = rule.factors[factor];
      if (about.split != Split::never && about.size > 1 && !rule.has_factor(slot, factor)) return false;
    }
    return true;
  }

  // Splits `tiling` further toward `wanted`, with axes that are not yet among `used`.
  static std::optional<Tiling> further(const Tiling& tiling, const Tiling& wanted, int64_t size, const Axes& used) {
    if (wanted.empty() || wanted == tiling) return std::nullopt;
    const Axes own = axes_of(tiling);
    Tiling result = extended(tiling, without(wanted, without(used, own)), size);
    if (tile_count(axes_of(result)) <= tile_count(own)) return std::nullopt;
    return result;
  }

  static bool extend_factor(OpSharding& chosen, int factor, const Tiling& wanted) {
    const Factor& about = chosen.rule->factors[factor];
    if (about.split == Split::never) return false;
    const bool needs_one_range = about.split == Split::by_offset || about.split == Split::by_lowering;
    auto tiling = further(chosen.tilings[factor], wanted, about.size, chosen.axes);
    if (!tiling || (needs_one_range && tiling->size() > 1)) return false;
    chosen.tilings[factor] = std::move(*tiling);
    chosen.axes.clear();
    for (const Tiling& each : chosen.tilings) chosen.axes = std::move(chosen.axes) + axes_of(each);
    return true;
  }

  static bool extend_op(OpSharding& chosen, int slot, const Sharding& sharding) {
    bool changed = false;
    for (size_t d = 0; d < sharding.dims.size(); ++d) {
      const DimFactors& factors = chosen.rule->dims[slot][d];
      if (sharding.dims[d].empty() || factors.empty()) continue;
      const std::vector<Tiling> wanted = chosen.rule->factor_tilings(factors, sharding.dims[d]);
      for (size_t i = 0; i < factors.size(); ++i) changed |= extend_factor(chosen, factors[i], wanted[i]);
    }
    return changed;
  }

  bool extend_value(ValueId id, const Sharding& wanted) {
    Sharding& sharding = out_.values[id];
    bool changed = false;
    for (size_t d = 0; d < sharding.dims.size(); ++d) {
      if (wanted.dims[d].empty() || wanted.dims[d] == sharding.dims[d]) continue;
      if (auto tiling =
              further(sharding.dims[d], wanted.dims[d], graph_.type(id).shape[d], sharding.tiled_axes())) {
        sharding.dims[d] = std::move(*tiling);
        changed = true;
      }
    }
    return changed;
  }

  // A large table goes before the batch if few of its rows are looked up, so that ids and rows move instead.
  void keep_tables_in_place() {
    for (size_t n = 0; n < graph_.nodes.size(); ++n) {
      OpSharding& chosen = out_.ops[n];
      if (!chosen.rule || chosen.rule->table < 0) continue;
      const ValueId table = value_in(graph_.nodes[n], chosen.rule->table);
      const int64_t bytes = graph_.type(table).bytes();
      if (bytes < 1 << 20 || 4 * graph_.type(value_in(graph_.nodes[n], chosen.rule->rows)).bytes() > bytes)
        continue;
      OpSharding again{chosen.rule, std::vector<Tiling>(chosen.tilings.size()), {}};
      extend_op(again, chosen.rule->table, allowed(graph_.nodes[n], out_.values[table]));
      for (int factor = 0; factor < std::ssize(chosen.tilings); ++factor)
        extend_factor(again, factor, chosen.tilings[factor]);
      chosen = std::move(again);
    }
  }

  // Where a constant's users disagree, making it whole on every device is cheaper than gathering it.
  void keep_constants_whole() {
    for (int n = static_cast<int>(graph_.nodes.size()) - 1; n >= 0; --n) {
      const Node& node = graph_.nodes[n];
      OpSharding& chosen = out_.ops[n];
      if (chosen.axes.empty() || node.results.empty() || !constant_[node.results[0]] || serves_its_users(n))
        continue;
      chosen.axes.clear();
      std::ranges::fill(chosen.tilings, Tiling{});
    }
  }

  bool serves_its_users(int n) const {
    const std::vector<ValueId>& results = graph_.nodes[n].results;
    for (int r = 0; r < std::ssize(results); ++r) {
      const Sharding made = out_.result_sharding(graph_, n, r);
      if (!made.partial.empty()) return false;
      for (const int user : neighbours_[results[r]]) {
        const std::vector<ValueId>& operands = graph_.nodes[user].operands;
        for (int i = 0; i < std::ssize(operands); ++i) {
          if (operands[i] != results[r]) continue;
          if (!refines(out_.operand_sharding(graph_, user, i), made, graph_.type(results[r]).shape)) return false;
        }
      }
    }
    return true;
  }

  const Graph& graph_;
  ShardingAssignment out_;
  // For each value, its users and its producer.
  std::vector<std::vector<int>> neighbours_;
  const std::vector<bool> weight_;
  // Whether a value comes from no parameter and nothing that is split, as masks and positions do.
  std::vector<bool> constant_;
  // The results of plait::to_process, which follow their operands alone.
  std::vector<bool> gathered_;
  Sharding scratch_;
  std::vector<bool> dirty_;
  std::vector<std::vector<int>> slot_orders_;
  std::unordered_map<const Call*, std::pair<const Node*, std::shared_ptr<const Rule>>> rules_;
};

}  // namespace

bool OpSharding::splits(Split kind) const {
  for (size_t factor = 0; factor < tilings.size(); ++factor) {
    if (!tilings[factor].empty() && rule->factors[factor].split == kind) return true;
  }
  return false;
}

Sharding ShardingAssignment::operand_sharding(const Graph& graph, int node, int operand) const {
  const Node& op = graph.nodes[node];
  if (op.is(ops::kConstrain)) return values[op.results[0]];
  if (op.is(ops::kToProcess)) return values[op.operands[0]];
  if (op.is(ops::kSumProcesses)) return graph.values[op.results[0]].constraint->sharding.reduced();
  if (op.is(ops::kToPerDevice)) return std::get<LocalSizes>(op.call->find("size")->value).sharding;
  const OpSharding& chosen = ops[node];
  if (!chosen.rule) return Sharding::replicated(graph.type(op.operands[operand]).rank());
  return chosen.rule->sharding_of(chosen.rule->dims[operand], chosen.tilings);
}

Sharding ShardingAssignment::result_sharding(const Graph& graph, int node, int result) const {
  const Node& op = graph.nodes[node];
  const ValueId id = op.results[result];
  if (op.is(ops::kConstrain) || op.is(ops::kToProcess)) return values[id];
  if (op.is(ops::kFromPerDevice) || op.is(ops::kSumProcesses)) {
    Sharding made = graph.values[id].constraint->sharding;
    made.stage = {};
    return made;
  }
  const OpSharding& chosen = ops[node];
  if (!chosen.rule) return Sharding::replicated(graph.type(id).rank());
  return chosen.result_sharding(graph, op, result);
}

Sharding OpSharding::result_sharding(const Graph& graph, const Node& node, int result) const {
  const int slot = static_cast<int>(node.operands.size()) + result;
  Sharding sharding = rule->sharding_of(rule->dims[slot], tilings);
  if (graph.type(node.results[result]).bytes() == 0) return sharding;
  for (int factor = 0; factor < std::ssize(tilings); ++factor) {
    if (tilings[factor].empty() || rule->has_factor(slot, factor)) continue;
    sharding.partial = as_set(sharding.partial + axes_of(tilings[factor]));
    sharding.reduction = rule->reduction;
  }
  return sharding;
}

ShardingAssignment propagate(const Graph& graph) { return Propagator(graph).run(); }

}  // namespace plait
