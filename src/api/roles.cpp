#include "api/roles.h"

#include <array>

namespace plait {

const char* axis_name(AxisRole role) {
  static constexpr std::array names{"fsdp", "cp", "tp", "pp"};
  return names.at(static_cast<size_t>(role));
}

Axes axes_for(const Mesh& mesh, AxisRole role) {
  const char* name = axis_name(role);
  return mesh.knows(name) ? mesh.axes({name}, name) : Axes{};
}

}  // namespace plait
