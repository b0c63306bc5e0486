#include "plait/pictures.h"

#include "api/annotations.h"
#include "api/runtime.h"

namespace plait {
namespace {

Picture picture_with_shape(const std::string& sharding, const Shape& shape, const PictureOptions& options) {
  TileGrid grid = parse_hlo(sharding);
  if (grid.devices.empty()) grid.devices = iota(global_runtime_device_count());
  return lay_out(grid, shape, (Engine::started() ? *topology().platform : kCpu).name, options);
}

}  // namespace

Picture picture_of(const at::Tensor& tensor, PictureOptions options) {
  check_on_device(tensor, "visualize_tensor_sharding");
  if (!sharding_of(tensor)) sync();
  // On a single host, the processes stand in for hosts.
  if (!options.devices_per_host && process_count() > 1) {
    const bool one_host = devices_per_host() == global_runtime_device_count();
    options.devices_per_host = one_host ? addressable_runtime_device_count() : devices_per_host();
  }
  const Sharding sharding = sharding_of(tensor).value_or(Sharding::replicated(tensor.dim()));
  return picture_with_shape(to_hlo(sharding), tensor.sizes().vec(), options);
}

Picture picture_of(const std::string& sharding, const PictureOptions& options) {
  return picture_with_shape(sharding, {}, options);
}

}  // namespace plait
