#include "compiler/autoshard/choose.h"

#include <map>

#include "compiler/analysis/estimate.h"
#include "compiler/autoshard/weight_classes.h"
#include "compiler/compile.h"
#include "compiler/ops/op.h"
#include "compiler/spmd/simplify.h"
#include "ir/ops.h"

namespace plait {
namespace {

// The nodes that all the trials together may compile, and the least and most trials.
constexpr int64_t kNodeBudget = 500'000;
constexpr int64_t kFewestTrials = 24;
constexpr int64_t kMostTrials = 96;
// A graph that ends before the optimizer still needs room for a gradient and two moments.
constexpr int64_t kStateCopies = 3;

// `sharded_*` split the weights too, which are then gathered for each use.
enum class Role : uint8_t { sharded_batch, batch, tensor, sharded_sequence, unused };

struct Candidate {
  // By axis, by block and by class.
  std::vector<Role> roles;
  std::vector<bool> splits_block;
  std::vector<bool> shards_class;

  auto operator<=>(const Candidate&) const = default;
};

// Memory comes first.
struct Score {
  int64_t bytes_over = 0;
  double seconds = 0;

  auto operator<=>(const Score&) const = default;
};

// Where data first meets a weight.
struct Entrance {
  int node;
  int slot;
};

std::vector<Entrance> find_entrances(const Graph& graph) {
  const std::vector<bool> from_parameter = depends_on_parameters(graph);
  std::vector<Entrance> entrances;
  const auto type = [&](const Entrance& at) -> const TensorType& {
    return graph.type(graph.nodes[at.node].operands[at.slot]);
  };
  // A mask leaves a weight a weight, so what follows one is no activation yet.
  std::vector<bool> from_batch(graph.values.size());
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    const Node& node = graph.nodes[n];
    if (node.results.empty() || graph.values[node.results[0]].per_device) continue;
    int64_t weight_size = -1;
    bool follows = false;
    for (const ValueId id : node.operands) {
      follows |= from_batch[id];
      if (from_parameter[id]) weight_size = std::max(weight_size, product(graph.type(id).shape));
    }
    const size_t known = entrances.size();
    for (int slot = 0; slot < std::ssize(node.operands) && weight_size >= 0 && !follows; ++slot) {
      // In a pointwise op, a weight is broadcast over a batch. An optimizer's state is no larger than its weight.
      const bool is_batch = !node.call->pointwise || product(type({n, slot}).shape) > weight_size;
      if (!from_parameter[node.operands[slot]] && type({n, slot}).rank() > 0 && is_batch)
        entrances.push_back({n, slot});
    }
    for (const ValueId result : node.results) from_batch[result] = follows || entrances.size() > known;
  }
  if (entrances.empty()) return {};
  // The others, such as positions, are the same for every row.
  const int64_t rows =
      type(std::ranges::max(entrances, {}, [&](const Entrance& at) { return product(type(at).shape); })).shape[0];
  std::erase_if(entrances, [&](const Entrance& at) { return type(at).shape[0] != rows; });
  return entrances;
}

// A frozen weight is not known to be a parameter. It is a matrix that is first used as a weight, or on the right of
// a product.
Graph with_frozen_weights(Graph graph) {
  const std::vector<std::vector<int>> users = users_of(graph);
  for (const ValueId input : graph.inputs) {
    Value& value = graph.values[input];
    if (value.parameter || !is_floating(value.type.dtype) || value.type.rank() < 2) continue;
    ValueId id = input;
    while (!users[id].empty() && is_view(graph.nodes[users[id][0]])) id = graph.nodes[users[id][0]].results[0];
    if (users[id].empty()) continue;
    const Node& user = graph.nodes[users[id][0]];
    const Op op(graph, user);
    for (const char* name : {"weight", "mat2"})
      value.parameter |= op.tensor(name) && user.operands[op.tensor(name).index] == id;
  }
  return graph;
}

class Search {
 public:
  Search(const Graph& graph, const std::vector<bool>& donated, std::vector<bool> trained,
         const AutoSharding& options)
      : graph_(graph),
        donated_(donated),
        trained_(std::move(trained)),
        options_(options),
        entrances_(find_entrances(graph)),
        weights_(graph, free_weights(graph), std::ranges::min(options.axes, {}, tile_count)),
        trials_left_(std::clamp(kNodeBudget / std::ssize(graph.nodes), kFewestTrials, kMostTrials)) {}

  Graph run() {
    if (entrances_.empty()) return graph_;
    const size_t axes = options_.axes.size();
    const auto roles = {Role::sharded_batch, Role::tensor, Role::batch, Role::sharded_sequence, Role::unused};
    for (const Role role : roles)
      consider({std::vector(axes, role), std::vector(weights_.blocks.size(), true),
                std::vector(weights_.classes.size(), true)});
    for (Candidate before; before != best_;) {
      before = best_;
      // The last axis has the fastest links, and so gains most from a change.
      for (size_t a = axes; a-- > 0;) {
        for (const Role role : roles) change([&](Candidate& c) { c.roles[a] = role; });
      }
      for (size_t b = 0; b < weights_.blocks.size() && has_role(Role::tensor); ++b)
        change([&](Candidate& c) { c.splits_block[b].flip(); });
    }
    for (size_t w = 0;
         w < weights_.classes.size() && (has_role(Role::sharded_batch) || has_role(Role::sharded_sequence)); ++w)
      change([&](Candidate& c) { c.shards_class[w].flip(); });
    return annotated(best_);
  }

 private:
  static std::vector<ValueId> free_weights(const Graph& graph) {
    std::vector<ValueId> free = graph.inputs;
    std::erase_if(free, [&](ValueId id) {
      return !graph.values[id].parameter || graph.values[id].constraint || graph.type(id).rank() == 0;
    });
    return free;
  }

  bool has_role(Role role) const { return std::ranges::count(best_.roles, role) > 0; }

  Axes axes_for(const Candidate& candidate, std::initializer_list<Role> roles) const {
    Axes axes;
    for (size_t a = 0; a < options_.axes.size(); ++a) {
      if (std::ranges::count(roles, candidate.roles[a]) > 0) axes = axes + options_.axes[a];
    }
    return axes;
  }

  void place_weights(Graph& graph, const Candidate& candidate) const {
    for (int c = 0; c < std::ssize(weights_.classes); ++c) {
      const Shape& shape = graph.type(weights_.classes[c][0]).shape;
      std::vector<Axes> axes(shape.size());
      for (size_t b = 0; b < weights_.blocks.size(); ++b) {
        if (candidate.splits_block[b] && weights_.blocks[b].contains(c))
          axes[weights_.blocks[b].at(c)] = axes_for(candidate, {Role::tensor});
      }
      if (candidate.shards_class[c])
        add_to_largest(axes, shape, axes_for(candidate, {Role::sharded_batch, Role::sharded_sequence}));
      const auto constraint = std::make_shared<Constraint>(Sharding::of_axes(shape, axes));
      for (const ValueId id : weights_.classes[c]) graph.values[id].constraint = constraint;
    }
  }

  Graph annotated(const Candidate& candidate) const {
    Graph graph = graph_.without_nodes();
    place_weights(graph, candidate);
    const auto constrain = std::make_shared<Call>(ops::unary(ops::kConstrain));
    auto entrance = entrances_.begin();
    for (int n = 0; n < std::ssize(graph_.nodes); ++n) {
      Node node = graph_.nodes[n];
      for (; entrance != entrances_.end() && entrance->node == n; ++entrance) {
        ValueId& data = node.operands[entrance->slot];
        const TensorType type = graph.type(data);
        std::vector<Axes> axes(type.rank());
        axes[0] = axes_for(candidate, {Role::sharded_batch, Role::batch});
        if (type.rank() > 1 && is_integral(type.dtype)) axes[1] = axes_for(candidate, {Role::sharded_sequence});
        const Sharding sharding = Sharding::of_axes(type.shape, axes);
        const ValueId split =
            graph.add_value({type, std::make_shared<Constraint>(sharding, sharding.tiled_axes(), /*open=*/true)});
        graph.nodes.push_back(node_for(node, constrain, {std::exchange(data, split)}, {split}));
      }
      graph.nodes.push_back(std::move(node));
    }
    return graph;
  }

  Score score(const Candidate& candidate) const {
    const Cluster& cluster = options_.cluster;
    const Schedule schedule = compile(annotated(candidate), Target(cluster));
    const Graph& program = schedule.graph;
    const Estimate estimated = estimate(program, schedule.order, donated_, cluster);
    int64_t bytes = estimated.most(&Estimate::OfStage::most_bytes);
    for (size_t i = 0; i < program.inputs.size(); ++i) {
      if (trained_[i] && !donated_[i]) bytes += kStateCopies * local_bytes(program.values[program.inputs[i]]);
    }
    return {std::max<int64_t>(bytes - cluster.memory_bytes, 0), estimated.seconds};
  }

  void consider(const Candidate& candidate) {
    if (scores_.contains(candidate) || trials_left_-- <= 0) return;
    const Score& found = scores_[candidate] = score(candidate);
    if (scores_.size() == 1 || found < scores_.at(best_)) best_ = candidate;
  }

  void change(const auto& how) {
    Candidate candidate = best_;
    how(candidate);
    consider(candidate);
  }

  const Graph& graph_;
  const std::vector<bool>& donated_;
  // By input: whether it was known to be a parameter.
  const std::vector<bool> trained_;
  const AutoSharding& options_;
  const std::vector<Entrance> entrances_;
  const WeightClasses weights_;
  int64_t trials_left_;
  std::map<Candidate, Score> scores_;
  Candidate best_;
};

}  // namespace

Graph choose_shardings(const Graph& recorded, const std::vector<bool>& donated, const AutoSharding& options) {
  Graph graph = with_frozen_weights(simplify(recorded));
  if (options.axes.empty() || graph.nodes.empty()) return graph;
  std::vector<bool> trained;
  for (const ValueId input : recorded.inputs) trained.push_back(recorded.values[input].parameter);
  return Search(graph, donated, std::move(trained), options).run();
}

}  // namespace plait
