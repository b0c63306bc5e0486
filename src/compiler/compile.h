#pragma once

#include "ir/graph.h"

namespace plait {

// Runs every pass, from a recorded graph to the program for all devices. It needs no runtime, and its time does
// not depend on the number of devices. With PLAIT_DUMP set, prints the graph between passes to standard error.
Graph compile(Graph graph);

}  // namespace plait
