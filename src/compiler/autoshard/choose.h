// Chooses shardings for what a graph leaves open.
//
// Propagation spreads a few annotations to every op, so the search is over annotations: what each axis of the mesh
// is for, which blocks are split by column and row, and which weights are sharded. A candidate's cost is the
// estimate for its compiled program, which is the sum of its nodes' costs and of the collectives on its edges. From
// the best uniform candidate, the search makes one change at a time for as long as that helps. It depends on no
// clock and no measurement, so every process makes the same choice.
#pragma once

#include "compiler/analysis/cost.h"

namespace plait {

struct AutoSharding {
  // The mesh's axes.
  std::vector<Axes> axes;
  // Its memory is the cap.
  Cluster cluster;
};

// Gives constraints to the weights that have none, and splits the batch. If no layout fits as it is, gives the
// smallest, for the memory planner to work on. `donated` is as for `estimate`.
Graph choose_shardings(const Graph& recorded, const std::vector<bool>& donated, const AutoSharding& options);

}  // namespace plait
