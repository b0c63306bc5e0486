#pragma once

#include "compiler/memory/plan.h"

namespace plait {

// For the smallest plan, which does not fit: by how much, what is in memory at its peak, and what would help.
std::string describe_shortfall(const Schedule& schedule, const std::vector<bool>& donated,
                               const MemoryLimits& limits, const Target& target);

}  // namespace plait
