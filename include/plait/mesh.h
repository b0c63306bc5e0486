// Meshes over all the runtime's devices. `Mesh` itself has `view`, `flatten` and `unflatten`.
#pragma once

#include "plait/runtime.h"
#include "sharding/mesh.h"

namespace plait {

// With the axes in the order given, as in {{"fsdp", 2}, {"tp", 2}}. One size may be -1, for the devices left.
inline Mesh make_mesh(const AxisSizes& sizes) { return Mesh::of_sizes(sizes, global_runtime_device_count()); }

// `device_ids` fills `mesh_shape` in row-major order, and may be in any order.
inline Mesh make_mesh(const Shape& device_ids, const Shape& mesh_shape,
                      const std::vector<std::string>& axis_names) {
  return {device_ids, mesh_shape, axis_names, global_runtime_device_count()};
}

}  // namespace plait
