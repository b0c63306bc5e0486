#pragma once

// How much more memory a device needs from some point of a schedule on. It is a lower bound, which takes every
// input for donated and every kernel for one that works in place, so a step that lacks this much is sure to run
// out.

#include <span>

#include "ir/schedule.h"

namespace plait {

struct Growth {
  int64_t bytes = 0;
  // The recorded op at the peak. Within an optimizer's update it is the first op, so that no weight is updated.
  int origin = -1;
};

Growth growth_after(const Graph& program, std::span<const Instruction> rest, int64_t device);

}  // namespace plait
