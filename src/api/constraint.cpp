#include "api/constraint.h"

namespace plait {

ConstraintPtr constraint_for(const TensorType& type, const Mesh& mesh, const PartitionSpec& spec, bool parameter,
                             const std::string& caller) {
  Constraint constraint{mesh.sharding(spec, type.shape, caller)};
  if (!parameter && type.rank() > 0) {
    const Axes all = constraint.sharding.tiled_axes();
    Axes others = is_integral(type.dtype) ? Axes{} : without(all, axes_of(constraint.sharding.dims[0]));
    if (mesh.knows("cp")) others = without(others, mesh.axes({"cp"}, caller));
    constraint.data_axes = without(all, others);
  }
  return std::make_shared<Constraint>(std::move(constraint));
}

}  // namespace plait
