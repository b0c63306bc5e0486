#pragma once

#include "ir/graph.h"

namespace plait {

// What the compiler must know of the devices.
struct Target {
  // See overlap.h.
  int64_t bucket_bytes = 0;
  // Whether they can run plait::fused.
  bool fuses = true;
};

// Runs every pass, from a recorded graph to the program for all devices. It needs no runtime, and its time does
// not depend on the number of devices. With PLAIT_DUMP set, prints the graph between passes to standard error.
Graph compile(Graph graph, const Target& target = {});

}  // namespace plait
