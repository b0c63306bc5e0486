// For a job whose processes each record a step on data of their own, as under DistributedDataParallel. Their graphs
// differ in shapes and in ops. They meet only where a weight is gathered, where a gradient is added up, and in what
// is done to split tensors as a whole, such as the update.
//
// A node is common if it leads to a value that is split over the processes, other than through a
// plait::sum_processes; or if it is made of such values alone, and does not serve only per-process nodes.
// Afterwards every other node is `per_process`, and reads a common value through a plait::to_process:
//
//   %h = plait::convert(%w)                        %h = plait::convert(%w)
//   %p = plait::slice(%positions, ...)             %1 = plait::to_process(%positions)
//   %y = aten::addmm(%p, %x, %h)           ->      %p = plait::slice(%1, ...) per_process
//                                                  %2 = plait::to_process(%h)
//                                                  %y = aten::addmm(%p, %x, %2) per_process
//
// Casts of a weight stay common, so that what is kept for backward is split. Which gathers there are
// depends only on the order in which the weights are used.
#pragma once

#include "ir/graph.h"

namespace plait {

// What must be the same in every process: an input, or else the recorded op at `origin`.
struct Witness {
  int input = -1;
  int origin = -1;
  // The recorded op that needs it.
  int user = -1;
};

struct Separated {
  Graph graph;
  // They cover all that the common nodes compute.
  std::vector<Witness> witnesses{};
};

// `process_axes` tell the processes apart.
Separated separate_processes(Graph graph, const Axes& process_axes);

}  // namespace plait
