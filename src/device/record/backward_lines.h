#pragma once

#include "ir/location.h"

namespace plait {

// Autograd's thread runs no Python, so an op there gets the line of the forward op that it differentiates.
// Remembers a line that is known, and looks up one that is not.
Location with_backward_line(Location location);

bool in_backward();

}  // namespace plait
