// The weights whose shardings are still to be chosen, with those of repeated layers tied.
#pragma once

#include <map>

#include "ir/graph.h"

namespace plait {

struct WeightClasses {
  // Inputs with the same type, which meet the same ops. In the order of their first use.
  std::vector<std::vector<ValueId>> classes;
  // Ways to split a block by column and by row, so that its activations need no reshard in between. Each gives the
  // dimension for some classes, and no class is in two.
  std::vector<std::map<int, int64_t>> blocks;

  // `free` are inputs without constraints. `probe` is any axis of the mesh.
  WeightClasses(const Graph& graph, const std::vector<ValueId>& free, const Axes& probe);
};

}  // namespace plait
