#pragma once

#include "ir/graph.h"

namespace plait {

// Puts a plait::check before each use of indices that were not shown to be in bounds when they were recorded. No
// kernel then meets a bad index, which a fused op could not refuse and a GPU would not survive.
//
//   %2 = embedding(%0, %1)   becomes   %3 = check(%1, least=0, ...); %2 = embedding(%0, %3)
Graph insert_checks(Graph program);

}  // namespace plait
