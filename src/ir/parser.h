// Reads the text that `to_string(graph)` prints. One line is one statement, and # begins a comment:
//
//   order @0 = [0, 2, 1, 3]
//   %x: f32[4, 8] constraint([4{2:1}, _], data={2:1}, open) = input
//   %w: f32[8, 8] parameter constraint([_, 8{2:2@0}] at 1{2:1@0}) line="train.py:3" = input
//   %y: f32[4, 8] = aten::mm(%x, mat2=%w) module="head" line="train.py:7"
//   %z: f32[4, 8] = aten::add_.Tensor(%y!, other=%x, alpha=$0) pointwise backward microbatch=1
//   return %z
//
// A value is %name: type, then its sharding if the graph is partitioned, then any of `parameter`, `per_device`,
// `on_host`, `constraint(...)` and the `line` of its annotation. A name that is a number is the value's id.
//
// A sharding has a tiling for each dimension (see tiling.h), then perhaps a stage, `at 1{2:1}`, and a partial
// reduction, `sum{2:2}`. An axis is size:stride, with @ if the devices are in an order of their own.
//
// Arguments have names, except for a first operand that is `self`. After one that the op writes to stands !, with
// the number of its result unless that is 0. They are:
//
//   %x  undefined  (%x, undefined)     an operand, a missing one, and a list of them
//   $3  new                            a lifted scalar, and an `out=` tensor
//   None  True  1  1.0  "tanh"  f32    constants
//   [1, 2]  floats[0.5]  complex(1.0, 2.0)
//   local([4, 8], [4{2:1}, _])         sizes that differ by device
//   all_gather({2:1}, concat_dim=0)    a collective: its axes, then split_dim, concat_dim, reduction, half, groups,
//   sources
//   {...}                              the body of a fused op
//
// After a call come any of `pointwise`, `may_fail`, `gathered`, `updates_parameter`, the phase, `per_process`,
// `microbatch`, `tile`, `module`, `origin` and `line`. The origin's default is the node's own place.
#pragma once

#include <string_view>

#include "ir/graph.h"

namespace plait {

// Throws std::invalid_argument with a line and a column. Nodes with equal calls and types share their call, as
// recorded ones do. What only `verify` would refuse is let through.
Graph parse_graph(std::string_view text);

}  // namespace plait
