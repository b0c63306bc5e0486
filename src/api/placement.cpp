#include "api/placement.h"

namespace plait {

PlacementPtr placement_for(const TensorType& type, const Mesh& mesh, const PartitionSpec& spec, bool parameter,
                           const std::string& caller) {
  Placement placement{mesh.sharding(spec, type.shape, caller)};
  if (!parameter && type.rank() > 0) {
    const Axes all = placement.sharding.tiled_axes();
    Axes others = is_integral(type.dtype) ? Axes{} : without(all, axes_of(placement.sharding.dims[0]));
    if (mesh.knows("cp")) others = without(others, mesh.axes({"cp"}, caller));
    placement.data_axes = without(all, others);
  }
  return std::make_shared<Placement>(std::move(placement));
}

}  // namespace plait
