#pragma once

#include "compiler/lower/fusion/group.h"

namespace plait {

// The program's nodes as launches, in an order that can run.
//
// A node that can fuse is held back while its next reader may join it. That brings together ops that were recorded
// far apart, such as the steps of one parameter's update in an optimizer that goes op by op over all of them. When
// a result is needed, its group takes in what it depends on, and then the nearby readers of what it holds, such as
// the sum for a bias's gradient. Other nodes keep their order.
std::vector<Launch> group_nodes(const Graph& program, const Platform& platform);

}  // namespace plait
