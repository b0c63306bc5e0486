#include "compiler/autoshard/weight_classes.h"

#include <algorithm>
#include <optional>

#include "base/hash.h"
#include "compiler/ops/op_info.h"
#include "compiler/spmd/propagate.h"

namespace plait {
namespace {

// Enough ops to tell a block's projections apart.
constexpr int kSignatureLength = 6;
// Each costs a propagation.
constexpr size_t kMaxProbes = 32;

struct Use {
  int node = -1;
  // The weight, or the view of it that the node takes.
  ValueId operand = -1;
};

class Finder {
 public:
  explicit Finder(const Graph& graph) : graph_(graph), users_(users_of(graph)), weight_(weight_flags(graph)) {}

  // The first node that puts the weight together with something else.
  Use first_use(ValueId id) const {
    while (!users_[id].empty()) {
      const Node& node = graph_.nodes[users_[id][0]];
      if (node.results.empty() || !weight_[node.results[0]]) return {users_[id][0], id};
      id = node.results[0];
    }
    return {};
  }

  Key signature(ValueId id) const {
    Key key = graph_.type(id).shape;
    for (int length = 0; length < kSignatureLength && !users_[id].empty();) {
      const Node& node = graph_.nodes[users_[id][0]];
      key.push_back(static_cast<int64_t>(hash_bytes(node.call->op.data(), node.call->op.size())));
      key.push_back(std::ranges::find(node.operands, id) - node.operands.begin());
      if (node.results.empty()) break;
      append_list(key, graph_.type(id = node.results[0]).shape);
      length += is_view(node) ? 0 : 1;
    }
    return key;
  }

  // For a product, the dimension of its weight that only the result shares.
  std::optional<int64_t> column_of(const Use& use) const {
    if (use.node < 0) return std::nullopt;
    const Node& node = graph_.nodes[use.node];
    const std::optional<Rule> rule = rule_for(Op(graph_, node));
    if (!rule || node.results.empty()) return std::nullopt;
    const auto own = static_cast<int>(std::ranges::find(node.operands, use.operand) - node.operands.begin());
    const auto result = static_cast<int>(node.operands.size());
    bool contracts = false;
    std::optional<int64_t> column;
    for (int64_t d = 0; d < std::ssize(rule->dims[own]); ++d) {
      for (const int factor : rule->dims[own][d]) {
        const bool is_shared = std::ranges::any_of(iota(result), [&](int64_t slot) {
          return !weight_[node.operands[slot]] && rule->has_factor(static_cast<int>(slot), factor);
        });
        contracts |= is_shared && !rule->has_factor(result, factor);
        if (!is_shared && rule->has_factor(result, factor)) column = d;
      }
    }
    return contracts ? column : std::nullopt;
  }

 private:
  const Graph& graph_;
  const std::vector<std::vector<int>> users_;
  const std::vector<bool> weight_;
};

}  // namespace

WeightClasses::WeightClasses(const Graph& graph, const std::vector<ValueId>& free, const Axes& probe) {
  const Finder finder(graph);
  std::vector<ValueId> order = free;
  std::ranges::stable_sort(order, {}, [&](ValueId id) { return finder.first_use(id).node; });
  std::map<Key, int> numbers;
  for (const ValueId id : order) {
    const auto [entry, added] = numbers.emplace(finder.signature(id), classes.size());
    (added ? classes.emplace_back() : classes[entry->second]).push_back(id);
  }

  Graph bare = graph;
  for (Value& value : bare.values) {
    if (value.constraint)
      value.constraint = std::make_shared<Constraint>(Sharding::replicated(value.type.rank()), Axes{}, true);
  }
  std::vector<bool> taken(classes.size());
  size_t probes = 0;
  for (int c = 0; c < std::ssize(classes) && probes < kMaxProbes; ++c) {
    const Use use = finder.first_use(classes[c][0]);
    const std::optional<int64_t> column = finder.column_of(use);
    if (taken[c] || !column) continue;
    Value& seed = bare.values[use.operand];
    Constraint split{Sharding::replicated(seed.type.rank())};
    split.sharding.dims[*column] = canonical({{seed.type.shape[*column], probe}});
    const ConstraintPtr before = std::exchange(seed.constraint, std::make_shared<Constraint>(std::move(split)));
    const ShardingAssignment assignment = propagate(bare);
    seed.constraint = before;
    ++probes;

    std::map<int, int64_t> block;
    // A split that spreads back to earlier weights has got into the stream between the blocks.
    bool leaks = false;
    for (int other = 0; other < std::ssize(classes); ++other) {
      for (const ValueId id : classes[other]) {
        const std::vector<Tiling>& dims = assignment.values[id].dims;
        const auto dim = std::ranges::find_if_not(dims, &Tiling::empty);
        if (dim == dims.end()) continue;
        leaks |= finder.first_use(id).node < use.node;
        if (!taken[other]) block.emplace(other, dim - dims.begin());
      }
    }
    if (leaks || block.empty()) continue;
    for (const auto& [member, dim] : block) taken[member] = true;
    blocks.push_back(std::move(block));
  }
}

}  // namespace plait
