#include "api/constraint.h"

#include "api/roles.h"

namespace plait {

ConstraintPtr constraint_for(const TensorType& type, const Mesh& mesh, const PartitionSpec& spec, bool parameter,
                             const std::string& caller) {
  Constraint constraint{mesh.sharding(spec, type.shape, caller)};
  if (!parameter && type.rank() > 0) {
    const Axes all = constraint.sharding.tiled_axes();
    Axes others = is_integral(type.dtype) ? Axes{} : without(all, axes_of(constraint.sharding.dims[0]));
    others = without(others, axes_for(mesh, AxisRole::sequence));
    constraint.data_axes = without(all, others);
  }
  return std::make_shared<Constraint>(std::move(constraint));
}

}  // namespace plait
