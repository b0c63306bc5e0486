// With several processes, each value has a hash of how it came about: from which uploads, ops and numbers.
// Processes whose values have the same lineage have the same data.
#pragma once

#include "device/tape.h"

namespace plait {

// Of a CPU tensor's type and elements.
uint64_t hash_of(const at::Tensor& tensor);
uint64_t lineage_of(const Recipe& recipe, const Lazies& operands, const Scalars& scalars);

}  // namespace plait
