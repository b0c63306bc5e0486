// Plays a schedule through without running it: when each node would run, and the memory in use then.
#pragma once

#include <algorithm>

#include "compiler/analysis/cost.h"
#include "ir/schedule.h"

namespace plait {

struct Estimate {
  struct Event {
    // Index into `stages`.
    int stage;
    int node;
    double start;
    double seconds;
    // On one of the stage's devices, while the node runs.
    int64_t bytes_in_use;
    int64_t bytes_moved;
  };
  struct OfStage {
    Stage stage;
    double flops = 0;
    int64_t bytes_received = 0;
    int64_t input_bytes = 0;
    int64_t output_bytes = 0;
    int64_t peak_bytes = 0;
    // The peak if kernels take all the workspace that they may, and other devices lag behind or run ahead. That
    // comes as this node runs.
    int64_t most_bytes = 0;
    int fullest_node = -1;
    // The most that a device has offloaded.
    int64_t host_bytes = 0;
  };

  // A program without stages has one.
  std::vector<OfStage> stages;
  // Views have none.
  std::vector<Event> events;
  double seconds = 0;

  // The largest of any stage.
  template <typename Number>
  Number most(Number OfStage::* field) const {
    return std::ranges::max(stages, {}, field).*field;
  }
};

// Takes a schedule for `Target(cluster)`. `donated` says by input whether nothing else needs it.
Estimate estimate(const Graph& program, const std::vector<Instruction>& order, const std::vector<bool>& donated,
                  const Cluster& cluster);

}  // namespace plait
