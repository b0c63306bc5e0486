// Models test their masks in the middle of a step, as in `if mask.all()`, and shift their labels before they use
// them as indices. Asking the devices would wait for the whole step before. But such values usually follow from
// integers that the host has.
#pragma once

#include "device/record/trace.h"

namespace plait {

// A pending value, if it takes little work on the host's own integers, and otherwise an undefined tensor. The trace
// stays as it is.
at::Tensor evaluate_on_host(const Trace& trace, const Lazy& wanted);

}  // namespace plait
