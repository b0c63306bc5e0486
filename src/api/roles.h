// What a mesh's axes are for. Users say so by naming them, and no other C++ knows those names.
#pragma once

#include "sharding/mesh.h"

namespace plait {

enum class AxisRole : uint8_t {
  data,      // splits the batch, and the weights between their uses
  sequence,  // splits the positions
  tensor,    // splits the weights, also while they are used
  stage,     // numbers a pipeline's stages
};

const char* axis_name(AxisRole role);
// None, if the mesh has no axis for that role.
Axes axes_for(const Mesh& mesh, AxisRole role);

}  // namespace plait
