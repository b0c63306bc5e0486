#pragma once

#include "ir/graph.h"

namespace plait {

// Runs every pass, from a recorded graph to the program for all devices. It needs no runtime, and its time does
// not depend on the number of devices. With PLAIT_DUMP set, prints the graph between passes to standard error.
// For `bucket_bytes`, see overlap.h.
Graph compile(Graph graph, int64_t bucket_bytes = 0);

}  // namespace plait
