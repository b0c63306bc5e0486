#pragma once

#include <optional>

#include "ir/location.h"

namespace plait {

// Autograd's thread runs no Python, so an op there gets the line of the forward op that it differentiates.
// Remembers a line that is known, and looks up one that is not.
Location with_backward_line(Location location);

// Autograd's numbers for the node that this thread made last, and for the node that it is running, if any.
uint64_t last_autograd_node();
std::optional<uint64_t> running_autograd_node();

bool in_backward();

}  // namespace plait
