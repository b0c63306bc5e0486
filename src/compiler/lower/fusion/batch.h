#pragma once

#include "compiler/lower/fusion/group.h"

namespace plait {

// The launches' nodes. A fused one also takes the later ones of its structure whose operands exist, as long as
// their results take at most `batch_bytes` more memory. So the updates of all parameters, or the casts of many
// weights, are one launch. A plain launch that shares with none becomes its own node again.
std::vector<Node> batch_launches(const Graph& program, std::vector<Launch> launches, int64_t batch_bytes);

// The reverse: the fused nodes that are `chosen`, by their places, become one for each body, or for each run of
// bodies that reads `least_bytes`.
Graph split_launches(const Graph& program, const std::function<bool(int)>& chosen, int64_t least_bytes = 0);

}  // namespace plait
