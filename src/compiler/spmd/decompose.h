#pragma once

#include <optional>

#include "compiler/spmd/propagate.h"

namespace plait {

// Rewrites each op that is split where its own kernel would be wrong, such as a softmax over a split dimension.
// Gives nothing if there is none. Ops that are not split that way keep their faster kernels.
std::optional<Graph> decompose(const Graph& graph, const ShardingAssignment& assignment);

}  // namespace plait
