// Decides what a program tiles, recomputes and offloads, so that it fits.
#pragma once

#include <limits>
#include <optional>

#include "compiler/memory/saving.h"
#include "compiler/target.h"
#include "ir/schedule.h"

namespace plait {

// In bytes, for one device.
struct MemoryLimits {
  int64_t device = std::numeric_limits<int64_t>::max();
  // What it may offload.
  int64_t host = 0;
  // What it holds that the program does not read.
  int64_t idle = 0;
};

struct MemoryPlan {
  Schedule schedule;
  std::vector<Saving> savings{};
  // What `bytes_needed` gives.
  int64_t bytes = 0;
  // The limits made a difference. Otherwise the schedule depends on the program and the target alone.
  bool is_capped = false;
  // It fits only if the idle tensors go to the host.
  bool offloads_idle = false;
  // If nothing fits: what is missing, what takes the memory, and what would help. The plan is then the smallest.
  std::string refusal{};
  // The op to blame, as in `Node::origin`, if it comes after an update, which then still counts.
  std::optional<int> refused_from{};
};

// These take a partitioned program, and fuse and schedule it. The first does what costs no time: it tiles a loss
// over a large vocabulary, and updates a weight as soon as its gradient is whole.
MemoryPlan plan_memory(const Graph& program, const Target& target);
// If that is not enough, this takes the fastest plan that fits, among tilings of the whole step, each with the
// recomputation and offloading that it still needs. `donated` says by input whether nothing else needs it.
MemoryPlan plan_memory(const Graph& program, const Target& target, const MemoryLimits& limits,
                       const std::vector<bool>& donated);

// The most that the fullest device may need, in any run.
int64_t bytes_needed(const Graph& program, const std::vector<Instruction>& order, const std::vector<bool>& donated,
                     const Target& target);

}  // namespace plait
