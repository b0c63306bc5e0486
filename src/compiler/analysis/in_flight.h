#pragma once

#include "compiler/analysis/footprint.h"
#include "ir/schedule.h"

namespace plait {

// On a GPU, a source outlives its last use until its readers are done. Beyond this many, its owner's kernels wait.
inline constexpr int kMostLentTensors = 3;

// By instruction: the bytes that a device may hold only because its peers are elsewhere in the program.
//
// One that is ahead keeps the source of a collective until they have read it. It knows that they have once it has
// finished a collective with them that they started later. And another process's messages may arrive before their
// turn.
Shape held_for_peers(const Graph& program, const std::vector<Instruction>& order, const Footprint& footprint,
                     const Cluster& cluster);

}  // namespace plait
