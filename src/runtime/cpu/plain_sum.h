#pragma once

#include "runtime/strides.h"

namespace plait::cpu {

// Writes the sum of `parts` to `target`, in their order. One part is a copy. It returns false, and does nothing,
// unless that can be done by simple loops on this thread.
bool try_plain_sum(const Window& target, c10::ArrayRef<Window> parts);

}  // namespace plait::cpu
