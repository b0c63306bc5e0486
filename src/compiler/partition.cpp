#include "compiler/partition.h"

#include <algorithm>

#include "compiler/reshard.h"
#include "ir/ops.h"

namespace plait {
namespace {

// A gathered copy serves later users only if they come within this many nodes of its last one. The q, k and v
// projections then share one gather, while a weight is freed after its layer and gathered again for backward.
constexpr int kReuseWindow = 40;

class Partitioner {
 public:
  Partitioner(const Graph& graph, const Layouts& layouts)
      : graph_(graph),
        layouts_(layouts),
        users_(users_of(graph)),
        is_output_(output_flags(graph)),
        copies_(graph.values.size()) {}

  Graph run() {
    for (const ValueId input : graph_.inputs) out_.inputs.push_back(define(input, input_sharding(input)));
    for (at_ = 0; at_ < std::ssize(graph_.nodes); ++at_) add_node();
    for (const ValueId output : graph_.outputs) {
      Value& value = out_.values[out_.outputs.emplace_back(home(output))];
      const Axes tiled = value.sharding.tiled_axes();
      const Axes batch = shared_axes(tiled, layouts_.data_axes[output]);
      value.placement = std::make_shared<Placement>(value.sharding, batch);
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
        Sharding needed = layouts_.operand_sharding(graph_, user, i);
        if (need && *need != needed) return std::nullopt;
        need = std::move(needed);
      }
    }
    return need;
  }

  // Data on the host can be laid out as its users like, at no cost.
  Sharding input_sharding(ValueId input) const {
    const Value& value = graph_.values[input];
    if (value.placement) return value.placement->sharding;
    return common_need(input).value_or(Sharding::replicated(value.type.rank()));
  }

  ValueId reshard(ValueId value, ValueId source, const Sharding& to) {
    const Node& node = graph_.nodes[at_];
    for (ReshardStep& step : plan_reshard(graph_.type(value).shape, sharding(source), to)) {
      Call call = ops::unary(ops::kReshard);
      call.set("kind", std::string(to_string(step.kind)));
      const ValueId result = add_value(value, std::move(step.to));
      out_.nodes.push_back({std::make_shared<Call>(call), {source}, {result}, 0, node.origin, node.location});
      source = result;
    }
    return source;
  }

  // Does the pending reduction, scattering it where the users want the value split.
  void settle(ValueId value) {
    const Sharding made = sharding(home(value));
    if (made.pending.empty()) return;
    const Shape& shape = graph_.type(value).shape;
    Sharding to = common_need(value).value_or(layouts_.values[value]);
    const bool only_shrinks = users_[value].size() == 1 && refines(to, made, shape);
    if (independent(to.tiled_axes(), made.pending) && !only_shrinks) {
      to = made.reduced();
    }
    copies_[value] = {{reshard(value, home(value), to), at_}};
  }

  ValueId obtain(ValueId value, const Sharding& needed) {
    settle(value);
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
    const ValueId made = reshard(value, source != copies.end() ? source->id : home(value), needed);
    copies.push_back({made, at_});
    return made;
  }

  // Whether a pending sum should wait for the value's one user, which may add it to others.
  bool may_stay_pending(ValueId value) const {
    if (is_output_[value] || users_[value].size() != 1) return false;
    const int user = users_[value][0];
    const OpLayout& layout = layouts_.ops[user];
    const Sharding& made = sharding(home(value));
    return layout.rule && layout.rule->linear && made.reduction == Reduction::sum &&
           independent(made.pending, layout.axes) &&
           graph_.type(graph_.nodes[user].results[0]).bytes() <= graph_.type(value).bytes();
  }

  // The pending sum that passes through the current node: one that all its operands have.
  Axes carried_sum(const std::vector<Sharding>& needs) const {
    const std::vector<ValueId>& operands = graph_.nodes[at_].operands;
    if (operands.empty()) return {};
    const Axes& pending = sharding(home(operands[0])).pending;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Sharding& held = sharding(home(operands[i]));
      if (held.pending != pending || held.dims != needs[i].dims) return {};
    }
    return pending;
  }

  static CallPtr local_call(const CallPtr& call, const OpLayout& layout) {
    if (layout.axes.empty() || layout.rule->size_arguments.empty()) return call;
    auto local = std::make_shared<Call>(*call);
    for (const SizeArgument& argument : layout.rule->size_arguments) {
      local->set(argument.name,
                 LocalSizes{argument.sizes, layout.rule->sharding_of(argument.dims, layout.tilings)});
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

  void add_node() {
    const Node& source = graph_.nodes[at_];
    const OpLayout& layout = layouts_.ops[at_];
    std::vector<Sharding> needs;
    for (int i = 0; i < std::ssize(source.operands); ++i)
      needs.push_back(layouts_.operand_sharding(graph_, at_, i));
    if (source.is(ops::kConstrain)) {
      const ValueId constrained = obtain(source.operands[0], needs[0]);
      copies_[source.results[0]] = {{constrained, at_}};
      return;
    }

    Node node{local_call(source.call, layout), {}, {}, source.first_scalar, source.origin, source.location};
    node.may_fail = !layout.rule || layout.rule->may_fail;
    node.updates_parameter = updates_parameter(source);
    const Axes carried = carried_sum(needs);
    for (size_t i = 0; i < needs.size(); ++i) {
      const ValueId operand = source.operands[i];
      node.gathered |= !layout.rule && !source.is(ops::kToPerDevice) && sharding(home(operand)).is_tiled();
      node.operands.push_back(carried.empty() ? obtain(operand, needs[i]) : home(operand));
    }
    for (int r = 0; r < std::ssize(source.results); ++r) {
      Sharding made = layouts_.result_sharding(graph_, at_, r);
      made.pending = as_set(made.pending + carried);
      node.results.push_back(define(source.results[r], std::move(made)));
    }
    out_.nodes.push_back(std::move(node));

    // A reduction that cannot wait is done at once, so that an unreduced gradient does not outlive its layer.
    for (const ValueId result : source.results) {
      const bool used = is_output_[result] || !users_[result].empty();
      if (used && !may_stay_pending(result)) settle(result);
    }
  }

  const Graph& graph_;
  const Layouts& layouts_;
  const std::vector<std::vector<int>> users_;
  std::vector<bool> is_output_;
  // For each value of the source graph, the values of the program that hold it.
  std::vector<std::vector<Copy>> copies_;
  Graph out_;
  int at_ = 0;
};

}  // namespace

Graph partition(const Graph& graph, const Layouts& layouts) { return Partitioner(graph, layouts).run(); }

}  // namespace plait
