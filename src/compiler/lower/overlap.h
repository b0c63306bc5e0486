#pragma once

#include "ir/graph.h"

namespace plait {

// How many nodes a collective of this value may be under way for. For a large one that is a fraction of a layer,
// which bounds the memory in flight. Values under `bucket_bytes` get longer, so that several can travel together.
int overlap_window(const Value& value, int64_t bucket_bytes);

// Moves each reduction down toward its first user. A device offers its part as soon as it has it, so it computes
// while the others' parts arrive. Takes a partitioned program.
Graph delay_reductions(Graph program, int64_t bucket_bytes);

}  // namespace plait
