#pragma once

#include <optional>

#include "ir/graph.h"

namespace plait {

// Moves each part of the update up to where its gradient is whole, so that the gradient is freed there. The commit
// point comes with it, so nothing moves above a node that may yet fail, in a first run too. Gives nothing if too
// little would move to matter, as after clipping. Weights go on sharing launches that read `launch_bytes`.
std::optional<Graph> update_early(const Graph& program, int64_t launch_bytes);

}  // namespace plait
