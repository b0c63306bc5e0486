#pragma once

#include "compiler/memory/plan.h"

namespace plait {

// From a recorded graph to the program for all devices, with its collectives and stages. It needs no runtime, and
// its time does not depend on the number of devices. With PLAIT_DUMP set, prints the graph between passes to
// standard error.
Graph distribute(Graph graph);

// The passes that depend on the devices. `donated` says by input whether nothing else needs it.
MemoryPlan lower(Graph program, const Target& target, const MemoryLimits& limits, const std::vector<bool>& donated);

// Both, with no limit on memory.
Schedule compile(Graph graph, const Target& target = Target());

}  // namespace plait
