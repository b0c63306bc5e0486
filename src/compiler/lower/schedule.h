#pragma once

#include "compiler/target.h"
#include "ir/schedule.h"

namespace plait {

// Decides the order, the overlap, the lifetimes and the commit point of a partitioned program.
//
// Each collective gets a window of a few times its own duration, by the cost model. It starts that long before its
// result is needed, and a reduction, whose source is only just made, is done that much later. Transfers count
// toward each other's windows, which bounds the memory in flight.
Schedule schedule(Graph program, const Target& target);

}  // namespace plait
