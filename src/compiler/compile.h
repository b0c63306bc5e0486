#pragma once

#include "compiler/target.h"
#include "ir/schedule.h"

namespace plait {

// From a recorded graph to the program for all devices, with its collectives and stages. It needs no runtime, and
// its time does not depend on the number of devices. With PLAIT_DUMP set, prints the graph between passes to
// standard error.
Graph distribute(Graph graph);

// The passes that depend on the devices. Values keep their ids.
Schedule lower(Graph program, const Target& target);

inline Schedule compile(Graph graph, const Target& target = Target()) {
  return lower(distribute(std::move(graph)), target);
}

}  // namespace plait
