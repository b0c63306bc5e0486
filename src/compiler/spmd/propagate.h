// Spreads the given shardings over a graph, in both directions, by choosing a tiling for each factor of each op.
//
// Axes that split the batch spread first, then the parameters' shardings, then the rest. A choice is only ever
// extended, so what comes later cannot take an axis that an op already uses. With x split on rows over `fsdp`,
// mm(x, w) has used that axis before w's sharding arrives, and w is gathered. No batch is split over `tp`, so w's
// `tp` does reach the op, and the weight stays.
#pragma once

#include <memory>
#include <vector>

#include "compiler/ops/rule.h"

namespace plait {

struct OpSharding {
  // Null for an op that runs on whole operands.
  std::shared_ptr<const Rule> rule;
  // By factor.
  std::vector<Tiling> tilings;
  // All that the tilings use.
  Axes axes;

  bool splits(Split kind) const;
  // For a node that has a rule.
  Sharding result_sharding(const Graph& graph, const Node& node, int result) const;
};

struct ShardingAssignment {
  std::vector<OpSharding> ops;
  // What each value's producer and users would like. It is advice, except for the results of constraints.
  std::vector<Sharding> values;
  // The axes that reached each value as part of the batch's split.
  std::vector<Axes> data_axes;

  // What the node needs an operand to be, and what it makes of a result.
  Sharding operand_sharding(const Graph& graph, int node, int operand) const;
  Sharding result_sharding(const Graph& graph, int node, int result) const;
};

ShardingAssignment propagate(const Graph& graph);

}  // namespace plait
