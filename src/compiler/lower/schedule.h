#pragma once

#include "compiler/target.h"
#include "ir/schedule.h"

namespace plait {

// Each collective gets a window of a few times its own duration, by the cost model. A reduction's source is only
// just made, so this moves the reduction, and the views of its result, down by that much.
void delay_reductions(Graph& program, const Target& target);

enum class Overlap : uint8_t { usual, none };

// Decides the overlap, the lifetimes and the commit point of a partitioned program, whose nodes keep their order.
//
// A collective or a reload starts one window before its result is needed, and an offload as soon as it can.
// Transfers count toward each other's windows, which bounds the memory in flight.
//
// The `common` collectives start in the order given, whatever the times, which differ between the processes.
Schedule schedule(Graph program, const Target& target, const std::vector<ValueId>& common = {},
                  Overlap overlap = Overlap::usual);

// The results of the collectives between processes that have graphs of their own, before any has been delayed.
std::vector<ValueId> common_collectives(const Graph& program);

// The node before which a first run commits.
int last_commit_point(const Graph& program);

}  // namespace plait
