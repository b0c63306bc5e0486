// With several processes, each value has a hash of how it came about: from which uploads, ops and numbers.
// Processes whose values have the same fingerprint have the same data.
#pragma once

#include "device/record/trace.h"

namespace plait {

// Of a CPU tensor's type and elements.
uint64_t hash_of(const at::Tensor& tensor);
uint64_t fingerprint_of(const Signature& signature, const Lazies& operands, const Scalars& scalars);

}  // namespace plait
