// The collectives of a program as reports list them.
#pragma once

#include "compiler/analysis/cost.h"

namespace plait {

struct ListedCollective {
  // The node that starts it.
  int node;
  // The value that it ends with.
  ValueId result;
  Traffic traffic;
};

// Those that are counted and move data, in order. The two halves of an all-reduce are one entry.
std::vector<ListedCollective> list_collectives(const Graph& program);

}  // namespace plait
