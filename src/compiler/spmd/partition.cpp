#include "compiler/spmd/partition.h"

#include <algorithm>

#include "compiler/ops/op.h"
#include "compiler/spmd/reshard.h"
#include "compiler/spmd/stages.h"
#include "compiler/spmd/widen.h"
#include "ir/ops.h"

namespace plait {
namespace {

// A gathered copy serves later users only if they come within this many nodes of its last one. The q, k and v
// projections then share one gather, while a weight is freed after its layer and gathered again for backward.
constexpr int kReuseWindow = 40;

class Partitioner {
 public:
  Partitioner(const Graph& graph, const ShardingAssignment& assignment)
      : graph_(graph),
        assignment_(assignment),
        users_(users_of(graph)),
        is_output_(output_flags(graph)),
        has_stages_(has_stages(graph)),
        weight_(weight_flags(graph)),
        producers_(graph.values.size()),
        copies_(graph.values.size()) {
    for (const Value& value : graph.values) {
      if (value.constraint) data_axes_ = data_axes_ + without(value.constraint->data_axes, data_axes_);
    }
  }

  Graph run() {
    out_.rounds_partials = graph_.rounds_partials;
    out_.process_axes = graph_.process_axes;
    for (const ValueId input : graph_.inputs) {
      out_.inputs.push_back(define(input, input_sharding(input)));
      out_.values.back().annotated_at = graph_.values[input].annotated_at;
    }
    for (at_ = 0; at_ < std::ssize(graph_.nodes); ++at_) add_node();
    for (const ValueId output : graph_.outputs) {
      Value& value = out_.values[out_.outputs.emplace_back(home(output))];
      const Axes tiled = value.sharding.tiled_axes();
      const Axes batch = shared_axes(tiled, assignment_.data_axes[output]);
      value.constraint = std::make_shared<Constraint>(value.sharding, batch);
    }
    return std::move(out_);
  }

 private:
  struct Copy {
    ValueId id;
    int last_use;
  };

  // The copy that lives as long as the value does.
  ValueId home(ValueId value) const { return copies_[value].front().id; }
  const Sharding& sharding(ValueId id) const { return out_.values[id].sharding; }

  DType& dtype(ValueId id) { return out_.values[id].type.dtype; }

  ValueId add_value(ValueId like, Sharding sharding) {
    const Value& value = graph_.values[like];
    return out_.add_value({value.type, nullptr, value.parameter, value.per_device, std::move(sharding)});
  }

  ValueId define(ValueId value, Sharding sharding) {
    copies_[value] = {{add_value(value, std::move(sharding)), at_}};
    return home(value);
  }

  // The sharding that all of a value's users need, if they agree.
  std::optional<Sharding> common_need(ValueId value) const {
    std::optional<Sharding> need;
    for (const int user : users_[value]) {
      const std::vector<ValueId>& operands = graph_.nodes[user].operands;
      for (int i = 0; i < std::ssize(operands); ++i) {
        if (operands[i] != value) continue;
        Sharding needed = assignment_.operand_sharding(graph_, user, i);
        if (need && *need != needed) return std::nullopt;
        need = std::move(needed);
      }
    }
    return need;
  }

  // Data on the host can be laid out as its users like, at no cost.
  Sharding input_sharding(ValueId input) const {
    const Value& value = graph_.values[input];
    if (value.constraint) return value.constraint->sharding.reduced();
    return common_need(input).value_or(Sharding::replicated(value.type.rank()));
  }

  ValueId reshard(ValueId value, ValueId source, const Sharding& to) {
    const Node& node = graph_.nodes[at_];
    for (ReshardStep& step : plan_reshard(graph_.type(value).shape, sharding(source), to)) {
      const ValueId result = add_value(value, std::move(step.to));
      if (!sharding(result).partial.empty()) dtype(result) = dtype(source);
      out_.nodes.push_back(node_for(node, reshard_call(std::move(step.collective)), {source}, {result}));
      source = result;
    }
    return source;
  }

  // Does the partial reduction, scattering it where the users want the value split.
  void reduce_partial(ValueId value) {
    const Sharding made = sharding(home(value));
    if (made.partial.empty()) return;
    const Shape& shape = graph_.type(value).shape;
    Sharding to = common_need(value).value_or(assignment_.values[value]);
    const bool only_shrinks = users_[value].size() == 1 && refines(to, made, shape);
    if (independent(to.tiled_axes(), made.partial) && !only_shrinks) {
      to = made.reduced();
    }
    copies_[value] = {{reshard(value, home(value), to), at_}};
  }

  ValueId obtain(ValueId value, const Sharding& needed) {
    reduce_partial(value);
    std::vector<Copy>& copies = copies_[value];
    copies.erase(std::remove_if(copies.begin() + 1, copies.end(),
                                [&](const Copy& copy) { return at_ - copy.last_use > kReuseWindow; }),
                 copies.end());
    const Shape& shape = graph_.type(value).shape;
    auto source = std::ranges::find_if(copies, [&](const Copy& copy) { return sharding(copy.id) == needed; });
    if (source != copies.end()) {
      source->last_use = at_;
      return source->id;
    }
    source = std::ranges::find_if(copies, [&](const Copy& c) { return refines(needed, sharding(c.id), shape); });
    const ValueId made = source != copies.end() ? reshard(value, source->id, needed) : bring(value, needed);
    copies.push_back({made, at_});
    return made;
  }

  // A backward product takes both a gradient and its transpose. Moving the one that is not transposed serves both.
  ValueId bring(ValueId value, const Sharding& needed) {
    const Node* permute = producers_[value];
    if (permute == nullptr || !permute->is(ops::kPermute) || weight_[value] ||
        users_[permute->operands[0]].size() == 1)
      return reshard(value, home(value), needed);
    Sharding before = needed;
    const Shape dims = Op(graph_, *permute).integers("dims");
    for (size_t d = 0; d < dims.size(); ++d) before.dims[dims[d]] = needed.dims[d];
    Node again = *permute;
    again.operands = {obtain(permute->operands[0], before)};
    again.results = {add_value(value, needed)};
    return out_.nodes.emplace_back(std::move(again)).results[0];
  }

  // Whether a partial sum should wait for the value's one user, which may add it to others. If that user would have
  // it scattered, the wait holds more memory, and so must be short.
  bool may_stay_partial(ValueId value) const {
    if (is_output_[value] || users_[value].size() != 1) return false;
    const int user = users_[value][0];
    const OpSharding& chosen = assignment_.ops[user];
    const Sharding& made = sharding(home(value));
    const bool can_wait = independent(made.partial, chosen.axes) ||
                          (user - at_ <= kReuseWindow && independent(made.partial, data_axes_));
    return chosen.rule && chosen.rule->linear && made.reduction == Reduction::sum && can_wait &&
           graph_.type(graph_.nodes[user].results[0]).bytes() <= graph_.type(value).bytes();
  }

  // Whether the current node may work on the parts of a partial sum. It must not round them, nor go on with a sum
  // that would have overflowed in float16.
  bool keeps_accuracy(ValueId operand) const {
    const DType declared = graph_.type(operand).dtype;
    return graph_.rounds_partials || is_view(graph_.nodes[at_]) ||
           (out_.type(home(operand)).dtype == accumulation_type(declared) && declared != DType::float16);
  }

  // Whether the devices each add up or multiply a part of that result of the current node.
  bool accumulates(int result) const {
    const OpSharding& chosen = assignment_.ops[at_];
    const Node& node = graph_.nodes[at_];
    const Sharding& made = sharding(home(node.results[result]));
    if (!chosen.rule || made.partial.empty() || made.reduction > Reduction::product) return false;
    return std::ranges::any_of(iota(chosen.tilings.size()), [&](int64_t factor) {
      const bool is_selection = chosen.rule->factors[factor].is_indexed;
      return !chosen.tilings[factor].empty() && !is_selection &&
             !chosen.rule->has_factor(static_cast<int>(node.operands.size()) + result, static_cast<int>(factor));
    });
  }

  // Gives the results that are partial their dtypes, and appends what stands for the node.
  void append(Node node, bool is_carried) {
    std::optional<DType> narrow;
    for (int r = 0; r < std::ssize(node.results); ++r) {
      const DType declared = dtype(node.results[r]);
      const DType held = is_carried       ? dtype(node.operands[0])
                         : accumulates(r) ? graph_.partial_type(declared)
                                          : declared;
      if (held != declared) narrow = declared;
      dtype(node.results[r]) = held;
    }
    const OpSharding& chosen = assignment_.ops[at_];
    if (chosen.splits(Split::by_lowering)) return chosen.rule->lower(out_, node);
    if (narrow && !is_carried) return append_widened(out_, std::move(node), *narrow);
    if (narrow) node.call = with_dtype(node.call, dtype(node.results[0]));
    out_.nodes.push_back(std::move(node));
  }

  // If all the current node's operands have one partial sum, and it can pass through: the shardings of the results.
  std::optional<std::vector<Sharding>> carried_sum() const {
    const Node& node = graph_.nodes[at_];
    const OpSharding& chosen = assignment_.ops[at_];
    if (node.operands.empty() || sharding(home(node.operands[0])).partial.empty()) return std::nullopt;
    const Axes& partial = sharding(home(node.operands[0])).partial;
    if (!std::ranges::all_of(node.operands, [&](ValueId operand) { return keeps_accuracy(operand); }))
      return std::nullopt;
    OpSharding unscattered{chosen.rule, {}, {}};
    for (const Tiling& tiling : chosen.tilings) unscattered.tilings.push_back(without(tiling, partial));
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Sharding& held = sharding(home(node.operands[i]));
      if (held.partial != partial ||
          held.dims != chosen.rule->sharding_of(chosen.rule->dims[i], unscattered.tilings).dims)
        return std::nullopt;
    }
    std::vector<Sharding> results;
    for (int r = 0; r < std::ssize(node.results); ++r) {
      Sharding& made = results.emplace_back(unscattered.result_sharding(graph_, node, r));
      made.partial = as_set(made.partial + partial);
    }
    return results;
  }

  static CallPtr local_call(const CallPtr& call, const OpSharding& chosen) {
    if (chosen.axes.empty() || chosen.rule->size_arguments.empty()) return call;
    auto local = std::make_shared<Call>(*call);
    for (const SizeArgument& argument : chosen.rule->size_arguments) {
      local->set(argument.name,
                 LocalSizes{argument.sizes, chosen.rule->sharding_of(argument.dims, chosen.tilings)});
    }
    return local;
  }

  // In place, or through `out=`.
  bool updates_parameter(const Node& node) const {
    const auto is_parameter = [&](ValueId id) { return graph_.values[id].parameter; };
    const auto is_written = [](const Argument& argument) { return argument.written_result >= 0; };
    return std::ranges::any_of(node.call->arguments, is_written) && !node.operands.empty() &&
           is_parameter(node.operands[0]) && graph_.type(node.operands[0]) == graph_.type(node.results[0]);
  }

  void add_constraint(const Node& source, ValueId tiled) {
    const ValueId result = source.results[0];
    if (const Location line = graph_.values[result].annotated_at; line != Location::unknown)
      out_.values[tiled].annotated_at = line;
    if (!has_stages_) {
      copies_[result] = {{tiled, at_}};
      return;
    }
    // An annotation on an activation says nothing of stages, unless the tensor outlives the graph.
    const Value& value = graph_.values[result];
    const Stage& stage = value.constraint->sharding.stage;
    const bool exact = !value.constraint->open && (!stage.is_everywhere() || value.parameter || is_output_[result]);
    out_.nodes.push_back(node_for(source, std::make_shared<Call>(stage_constraint(stage, exact)), {tiled},
                                  {define(result, sharding(tiled))}));
  }

  void add_node() {
    const Node& source = graph_.nodes[at_];
    const OpSharding& chosen = assignment_.ops[at_];
    std::vector<Sharding> needs;
    for (int i = 0; i < std::ssize(source.operands); ++i)
      needs.push_back(assignment_.operand_sharding(graph_, at_, i));
    if (source.is(ops::kConstrain)) {
      return add_constraint(source, obtain(source.operands[0], needs[0]));
    }

    // No earlier copy serves, since another process may have none.
    if (const ValueId operand = source.is(ops::kToProcess) ? source.operands[0] : -1; operand >= 0) {
      reduce_partial(operand);
      const Sharding own = assignment_.result_sharding(graph_, at_, 0);
      copies_[source.results[0]] = {{reshard(operand, home(operand), own), at_}};
      return;
    }

    Node node = node_for(source, local_call(source.call, chosen), {}, {});
    node.first_scalar = source.first_scalar;
    const bool keeps_shards = source.is(ops::kToPerDevice) || source.is(ops::kSumProcesses);
    node.may_fail = chosen.rule ? chosen.rule->may_fail : !source.is(ops::kSumProcesses);
    node.updates_parameter = updates_parameter(source);
    const std::optional<std::vector<Sharding>> carried = carried_sum();
    for (size_t i = 0; i < needs.size(); ++i) {
      const ValueId operand = source.operands[i];
      node.gathered |= !chosen.rule && !keeps_shards && sharding(home(operand)).is_tiled();
      node.operands.push_back(carried ? home(operand) : obtain(operand, needs[i]));
    }
    for (int r = 0; r < std::ssize(source.results); ++r) {
      node.results.push_back(
          define(source.results[r], carried ? (*carried)[r] : assignment_.result_sharding(graph_, at_, r)));
      producers_[source.results[r]] = &source;
    }
    append(std::move(node), carried.has_value());
    // A reduction that cannot wait is done at once, so that an unreduced gradient does not outlive its layer.
    for (const ValueId result : source.results) {
      const bool used = is_output_[result] || !users_[result].empty();
      if (used && !may_stay_partial(result)) reduce_partial(result);
    }
  }

  const Graph& graph_;
  const ShardingAssignment& assignment_;
  const std::vector<std::vector<int>> users_;
  const std::vector<bool> is_output_;
  const bool has_stages_;
  const std::vector<bool> weight_;
  std::vector<const Node*> producers_;
  // Those of any constraint.
  Axes data_axes_;
  // For each value of the source graph, the values of the program that hold it.
  std::vector<std::vector<Copy>> copies_;
  Graph out_;
  int at_ = 0;
};

}  // namespace

Graph partition(const Graph& graph, const ShardingAssignment& assignment) {
  return Partitioner(graph, assignment).run();
}

}  // namespace plait
