// Per-device code. A per-device tensor has one shape and a different value on each device. Its collectives are
// recorded like any op, so the order of the program is their order.
//
// Gradients treat the devices as separate computations whose losses add up: a replicated input's gradient is the
// sum of the devices', and each copy of a replicated result gets an equal share of its gradient.
#pragma once

#include <functional>
#include <initializer_list>
#include <utility>

#include "plait/nested.h"
#include "plait/sharding.h"
#include "sharding/groups.h"

namespace plait {

bool is_per_device(const at::Tensor& tensor);

// Each device's shard of a whole tensor. The split must be even. Errors begin with `caller`.
at::Tensor enable_manual_sharding(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                                  const std::string& caller = "enable_manual_sharding");
// The inverse. It refuses a tensor that may vary along an axis that the spec omits.
at::Tensor disable_manual_sharding(const at::Tensor& tensor, const Mesh& mesh, const PartitionSpec& spec,
                                   const std::optional<Shape>& full_shape = std::nullopt,
                                   const std::string& caller = "disable_manual_sharding");

// While it lives, random numbers that this thread draws for no tensor, as by torch::rand, differ between devices
// whose `arguments` do. Those for a tensor, as in dropout, always follow that tensor.
class PerDeviceRegion {
 public:
  explicit PerDeviceRegion(const std::vector<at::Tensor>& arguments);
  ~PerDeviceRegion() { leave_(); }
  PerDeviceRegion(const PerDeviceRegion&) = delete;
  PerDeviceRegion& operator=(const PerDeviceRegion&) = delete;

 private:
  std::function<void()> leave_;
};

// Gives a function of whole tensors in which `function` sees each device's shards. There is one spec for each
// tensor among the arguments, and one for each among the results. Pass every tensor that needs a gradient as an
// argument.
template <typename Function>
auto shard_map(Function function, const Mesh& mesh, std::initializer_list<PartitionSpec> in_specs,
               std::initializer_list<PartitionSpec> out_specs) {
  const auto convert = [](auto& values, const std::vector<PartitionSpec>& specs, const char* what, auto direction) {
    if (const size_t count = tensors_in(values).size(); count != specs.size()) {
      throw std::invalid_argument("shard_map: got " + std::to_string(count) + " tensors as " + what + ", but " +
                                  std::to_string(specs.size()) + " specs for them. Give one for each.");
    }
    auto spec = specs.begin();
    visit_tensors(values, [&](at::Tensor& tensor) { tensor = direction(tensor, *spec++); });
  };
  return [=, in = std::vector(in_specs), out = std::vector(out_specs)](auto... arguments) {
    std::tuple<decltype(arguments)...> shards(std::move(arguments)...);
    convert(shards, in, "arguments", [&](const at::Tensor& tensor, const PartitionSpec& spec) {
      return enable_manual_sharding(tensor, mesh, spec, "shard_map");
    });
    const PerDeviceRegion region(tensors_in(shards));
    auto results = std::apply(function, shards);
    convert(results, out, "results", [&](const at::Tensor& tensor, const PartitionSpec& spec) {
      return disable_manual_sharding(tensor, mesh, spec, std::nullopt, "shard_map");
    });
    return results;
  };
}

// The devices that take part together: {} for all of them, {mesh, "tp"} for those that differ only on some axes, or
// lists of ids, as in {{0, 1}, {2, 3}}.
struct DeviceGroups : Groups {
  DeviceGroups() = default;
  DeviceGroups(const Mesh& mesh, const AxisList& axes, const std::string& caller = "groups");
  DeviceGroups(std::initializer_list<Shape> ids) : Groups(ids) {}
  explicit DeviceGroups(Groups ids) : Groups(std::move(ids)) {}
};

// These take per-device tensors. `reduction` is "sum", "mul", "min", "max", "and" or "or". Dimensions may be
// negative. `shard_count` and `split_count` are the size of a group.
at::Tensor all_gather(const at::Tensor& value, int64_t dim = 0, const DeviceGroups& groups = {});
at::Tensor all_reduce(const std::string& reduction, const at::Tensor& value, double scale = 1,
                      const DeviceGroups& groups = {});
at::Tensor reduce_scatter(const std::string& reduction, const at::Tensor& value, double scale, int64_t dim,
                          int64_t shard_count, const DeviceGroups& groups = {});
at::Tensor all_to_all(const at::Tensor& value, int64_t split_dim, int64_t concat_dim, int64_t split_count,
                      const DeviceGroups& groups = {});
// Pairs of source and target. A device that is no target gets zeros.
at::Tensor collective_permute(const at::Tensor& value, const std::vector<std::pair<int64_t, int64_t>>& pairs);
// Each device's index along an axis, or along several taken as one, as a per-device int64 scalar.
at::Tensor axis_index(const Mesh& mesh, const AxisList& axes);

}  // namespace plait
