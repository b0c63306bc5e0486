#include "compiler/spmd/stages.h"

#include <algorithm>
#include <optional>

#include "compiler/ops/op.h"
#include "compiler/spmd/reshard.h"
#include "ir/ops.h"

namespace plait {
namespace {

const Stage& wanted_stage(const Node& constraint) {
  return std::get<LocalSizes>(constraint.call->find("where")->value).sharding.stage;
}

class StagePlacer {
 public:
  StagePlacer(const Graph& program, const Graph& recorded)
      : program_(program),
        weight_(weight_flags(program)),
        activation_(program.values.size()),
        stages_(program.values.size()),
        producer_(program.values.size(), -1) {
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      const ValueId input = program.inputs[i];
      if (const ConstraintPtr& constraint = recorded.values[recorded.inputs[i]].constraint)
        stages_[input] = constraint->sharding.stage;
      activation_[input] = !weight_[input] && !stages_[input].is_everywhere();
    }
  }

  Graph run() {
    for (const Node& node : program_.nodes) follow_operands(node);
    follow_users();
    out_ = program_.without_nodes();
    out_.outputs.clear();
    for (ValueId id = 0; id < std::ssize(stages_); ++id) {
      out_.values[id].sharding.stage = stages_[id];
      copies_.push_back({id});
    }
    for (int n = 0; n < std::ssize(program_.nodes); ++n) emit(program_.nodes[n], node_stages_[n]);
    for (const ValueId output : program_.outputs) add_output(output);
    return std::move(out_);
  }

 private:
  bool is_fixed(ValueId id) const { return producer_[id] < 0 || program_.nodes[producer_[id]].is(ops::kToStage); }

  // Not if its tensors are per-device, or are split over the stages' own axes.
  bool can_run_on(const Node& node, const Stage& stage) const {
    const auto fits = [&](ValueId id) {
      const Value& value = program_.values[id];
      return !value.per_device && independent(value.sharding.axes(), stage.axes);
    };
    return !node.is(ops::kFromPerDevice) && std::ranges::all_of(node.operands, fits) &&
           std::ranges::all_of(node.results, fits);
  }

  Stage stage_for(const Node& node) const {
    if (node.operands.empty()) return {};
    const auto claim = [&](int64_t slot) {
      const ValueId id = node.operands[slot];
      const bool is_number = product(program_.type(id).shape) <= 1;
      return std::tuple{!stages_[id].is_everywhere(),
                        node.call->writes(static_cast<int>(slot)),
                        !is_number,
                        !weight_[id],
                        program_.type(id).bytes(),
                        producer_[id]};
    };
    const Stage& found = stages_[node.operands[std::ranges::max(iota(node.operands.size()), {}, claim)]];
    if (!node.is(ops::kToStage)) return found;
    const bool moves =
        Op(program_, node).flag("exact") || (!found.is_everywhere() && !wanted_stage(node).is_everywhere());
    return moves ? wanted_stage(node) : found;
  }

  void follow_operands(const Node& node) {
    const Stage wanted = stage_for(node);
    const Stage& stage = node_stages_.emplace_back(can_run_on(node, wanted) ? wanted : Stage{});
    const bool inherits =
        std::ranges::any_of(node.operands, [&](ValueId id) { return static_cast<bool>(activation_[id]); });
    for (const ValueId result : node.results) {
      stages_[result] = stage;
      producer_[result] = static_cast<int>(node_stages_.size()) - 1;
      activation_[result] = inherits || (!stage.is_everywhere() && !weight_[result]);
    }
  }

  void follow_users() {
    const std::vector<std::vector<int>> users = users_of(program_);
    const std::vector<bool> is_output = output_flags(program_);
    for (int n = static_cast<int>(program_.nodes.size()) - 1; n >= 0; --n) {
      const Node& node = program_.nodes[n];
      std::optional<Stage> common;
      bool moves = !node.is(ops::kToStage) || !Op(program_, node).flag("exact");
      for (const ValueId result : node.results) {
        moves &= !activation_[result] && !is_output[result];
        for (const int user : users[result]) {
          moves &= common.value_or(node_stages_[user]) == node_stages_[user];
          common = node_stages_[user];
        }
      }
      if (!moves || !common || common->is_everywhere() || !can_run_on(node, *common)) continue;
      node_stages_[n] = *common;
      for (const ValueId result : node.results) stages_[result] = *common;
    }
  }

  const Stage& stage_of(ValueId copy) const { return out_.values[copy].sharding.stage; }

  // A copy that is on exactly that stage.
  ValueId obtain(ValueId value, const Stage& stage, const Node& user) {
    std::vector<ValueId>& copies = copies_[value];
    if (const auto known = std::ranges::find(copies, stage, [&](ValueId id) { return stage_of(id); });
        known != copies.end())
      return *known;
    const auto kind =
        stage_of(copies[0]).is_everywhere() ? Collective::Kind::none : Collective::Kind::collective_permute;
    Value copy = out_.values[copies[0]];
    copy.constraint = nullptr;
    copy.sharding.stage = stage;
    const CallPtr call = reshard_call(kind, out_.values[copies[0]], copy);
    const ValueId made = out_.add_value(std::move(copy));
    out_.nodes.push_back(node_for(user, call, {copies[0]}, {made}));
    return copies.emplace_back(made);
  }

  void emit(Node node, const Stage& stage) {
    if (node.is(ops::kToStage)) {
      copies_[node.results[0]] = {obtain(node.operands[0], stage, node)};
      return;
    }
    for (ValueId& operand : node.operands) {
      const ValueId home = copies_[operand][0];
      operand = stage_of(home).is_everywhere() && !node.results.empty() ? home : obtain(operand, stage, node);
    }
    out_.nodes.push_back(std::move(node));
  }

  void add_output(ValueId output) {
    const bool spreads = program_.type(output).rank() == 0 && !is_fixed(output);
    const ValueId id = spreads ? obtain(output, {}, program_.nodes[producer_[output]]) : copies_[output][0];
    Value& value = out_.values[out_.outputs.emplace_back(id)];
    value.constraint = std::make_shared<Constraint>(value.sharding, program_.values[output].constraint->data_axes);
  }

  const Graph& program_;
  const std::vector<bool> weight_;
  // Whether the value comes of something on a stage that is more than weights.
  std::vector<bool> activation_;
  std::vector<Stage> stages_;
  std::vector<int> producer_;
  std::vector<Stage> node_stages_;
  // For each value of `program_`, the values of `out_` that hold it.
  std::vector<std::vector<ValueId>> copies_;
  Graph out_;
};

}  // namespace

bool has_stages(const Graph& graph) {
  return std::ranges::any_of(graph.values, [](const Value& value) {
    return value.constraint && !value.constraint->sharding.stage.is_everywhere();
  });
}

Call stage_constraint(const Stage& stage, bool exact) {
  return {ops::kToStage, {{"self", Operand{0}}, {"where", LocalSizes{{}, {.stage = stage}}}, {"exact", exact}}};
}

Graph place_on_stages(const Graph& program, const Graph& recorded) { return StagePlacer(program, recorded).run(); }

}  // namespace plait
