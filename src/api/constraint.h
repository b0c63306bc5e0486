// From a user's spec to what the compiler is told.
#pragma once

#include <ATen/core/Tensor.h>

#include "ir/graph.h"
#include "sharding/mesh.h"

namespace plait {

// The data axes of a tensor that is no parameter are those on its first dimension, the mesh's sequence axis, and
// for integers, such as token ids, all of them.
ConstraintPtr constraint_for(const TensorType& type, const Mesh& mesh, const PartitionSpec& spec, bool parameter,
                             const std::string& caller);

}  // namespace plait
