#pragma once

#include "ir/graph.h"

namespace plait {

// Cuts in two each 16-bit matmul that has a tensor with long rows of no whole number of units, such as logits over
// 50,257 words. The bulk then gets a kernel that is several times as fast.
//
//   %2 = mm(%0, %1)   becomes   %3 = mm_bulk(%0, %1, dim=1); %2 = mm_rest(%0, %1, dim=1, out=%3!)
Graph split_ragged_matmuls(Graph program, int64_t unit);

}  // namespace plait
