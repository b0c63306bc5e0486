#include "compiler/analysis/blame.h"

#include <deque>
#include <set>

#include "compiler/analysis/estimate.h"
#include "compiler/compile.h"

namespace plait {
namespace {

// Each costs a compilation.
constexpr size_t kMaxLines = 24;
constexpr double kMemoryMargin = 1.1;
constexpr double kWorkMargin = 1.01;

std::vector<ValueId> values_of(const Node& node) {
  std::vector<ValueId> values = node.operands;
  values.insert(values.end(), node.results.begin(), node.results.end());
  return values;
}

Graph without_line(Graph graph, Location line) {
  for (Value& value : graph.values) {
    if (!value.constraint || value.annotated_at != line) continue;
    Constraint free{Sharding::replicated(value.type.rank()), {}, /*open=*/true};
    free.sharding.stage = value.constraint->sharding.stage;
    value.constraint = std::make_shared<Constraint>(std::move(free));
  }
  for (const ValueId input : graph.inputs) {
    ConstraintPtr& constraint = graph.values[input].constraint;
    if (constraint && constraint->open && constraint->sharding.is_replicated()) constraint = nullptr;
  }
  return graph;
}

// Without these the step would be tensor parallel in place of data parallel: another plan, and no correction.
std::vector<Location> lines_that_split_the_batch(const Graph& graph) {
  const std::vector<bool> from_parameter = depends_on_parameters(graph);
  std::vector<Location> lines;
  for (size_t id = 0; id < from_parameter.size(); ++id) {
    const Value& value = graph.values[id];
    if (!from_parameter[id] && value.constraint && !value.constraint->data_axes.empty())
      lines.push_back(value.annotated_at);
  }
  return lines;
}

}  // namespace

Graph with_every_line(Graph program) {
  std::vector<const Node*> producers(program.values.size());
  for (Node& node : program.nodes) {
    for (size_t i = node.operands.size(); i-- > 0 && node.location == Location::unknown;) {
      const Node* producer = producers[node.operands[i]];
      if (producer == nullptr) continue;
      node.location = producer->location;
      node.scope.module = producer->scope.module;
    }
    for (const ValueId id : node.results) producers[id] = &node;
  }
  return program;
}

Blame::Blame(const Graph& program) : program_(program), neighbours_(program.values.size()) {
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    for (const ValueId id : values_of(program.nodes[n])) neighbours_[id].push_back(n);
  }
}

const std::vector<Location>& Blame::nearest(const Axis& axis) {
  const auto known = std::ranges::find(nearest_, axis, [](const auto& entry) { return entry.first; });
  if (known != nearest_.end()) return known->second;
  std::vector<Location>& lines = nearest_.emplace_back(axis, program_.values.size()).second;
  const auto has_axis = [&](ValueId id) { return !independent(program_.values[id].sharding.axes(), Axes{axis}); };
  std::deque<ValueId> queue;
  for (ValueId id = 0; id < std::ssize(lines); ++id) {
    if (program_.values[id].annotated_at != Location::unknown && has_axis(id))
      lines[queue.emplace_back(id)] = program_.values[id].annotated_at;
  }
  for (; !queue.empty(); queue.pop_front()) {
    for (const int n : neighbours_[queue.front()]) {
      for (const ValueId id : values_of(program_.nodes[n])) {
        if (lines[id] == Location::unknown && has_axis(id)) lines[queue.emplace_back(id)] = lines[queue.front()];
      }
    }
  }
  return lines;
}

std::vector<Location> Blame::annotations_behind(ValueId source, ValueId result, const Axes& axes) {
  std::vector<Location> lines;
  const auto add = [&](Location line) {
    if (line != Location::unknown && std::ranges::count(lines, line) == 0) lines.push_back(line);
  };
  if (std::max(source, result) >= std::ssize(neighbours_)) return lines;  // made by a later pass
  add(program_.values[result].annotated_at);
  // What the result meets shows why the op could not take the source as it was.
  std::vector<ValueId> involved{result};
  for (const int n : neighbours_[result])
    std::ranges::copy(values_of(program_.nodes[n]), std::back_inserter(involved));
  std::ranges::stable_partition(involved, [&](ValueId id) { return id != source; });
  for (const ValueId id : involved) {
    for (const Axis& axis : axes) add(nearest(axis)[id]);
  }
  return lines;
}

std::vector<NeedlessAnnotation> needless_annotations(const Graph& recorded, const std::vector<bool>& donated,
                                                     const Cluster& cluster) {
  const std::vector<Location> spared = lines_that_split_the_batch(recorded);
  std::set<Location> seen(spared.begin(), spared.end());
  seen.insert(Location::unknown);
  std::vector<Location> lines;
  for (const Value& value : recorded.values) {
    if (value.constraint && lines.size() < kMaxLines && seen.insert(value.annotated_at).second)
      lines.push_back(value.annotated_at);
  }
  if (lines.empty()) return {};
  // Replicas that share out their products would hide the work that an annotation saves.
  Target target(cluster);
  target.shared_memory = {};
  const auto estimate_of = [&](const Graph& graph) {
    const Schedule schedule = compile(graph, target);
    return estimate(schedule.graph, schedule.order, donated, cluster);
  };
  using Totals = Estimate::OfStage;
  const Estimate with = estimate_of(recorded);
  std::vector<NeedlessAnnotation> found;
  for (const Location line : lines) {
    const Estimate other = estimate_of(without_line(recorded, line));
    const int64_t saved = with.most(&Totals::bytes_received) - other.most(&Totals::bytes_received);
    const auto grows = [&](int64_t Totals::* bytes) {
      return static_cast<double>(other.most(bytes)) > kMemoryMargin * static_cast<double>(with.most(bytes));
    };
    // The weights take memory between steps too.
    const bool costs_more = other.most(&Totals::flops) > kWorkMargin * with.most(&Totals::flops) ||
                            grows(&Totals::peak_bytes) || grows(&Totals::input_bytes);
    if (saved > 0 && !costs_more) found.push_back({line, saved});
  }
  std::ranges::stable_sort(found, std::greater<>(), &NeedlessAnnotation::bytes_saved);
  return found;
}

}  // namespace plait
