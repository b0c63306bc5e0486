#pragma once

// Makes a 16-bit op give its partial results in float32, so that they are rounded once, after their reduction.

#include "ir/graph.h"

namespace plait {

// Appends what stands for `node`, of which some results that were to have the dtype `narrow` are now float32. The
// others keep their dtypes.
//
//   %2: f32[] sum{2:1} = aten::dot(%0, %1)     becomes     %3: f32[4] = plait::convert(%0)
//                                                          %4: f32[4] = plait::convert(%1)
//                                                          %2: f32[] sum{2:1} = aten::dot(%3, %4)
void append_widened(Graph& program, Node node, DType narrow);

// The call, with any `dtype` argument set to that of its result.
CallPtr with_dtype(const CallPtr& call, DType dtype);

}  // namespace plait
