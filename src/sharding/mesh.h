// Names for axes. A mesh knows nothing of a runtime, so it can describe a cluster that is not there.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "sharding/sharding.h"

namespace plait {

// A mesh axis, by index or by name.
using AxisRef = std::variant<int64_t, std::string>;
// No axis, one or several, major first: {}, "dp" or {"dp", "tp"}.
struct AxisList : std::vector<AxisRef> {
  AxisList() = default;
  AxisList(const char* name) : vector{std::string(name)} {}
  AxisList(std::string name) : vector{std::move(name)} {}
  AxisList(int index) : vector{int64_t{index}} {}
  AxisList(std::initializer_list<AxisRef> axes) : vector(axes) {}
  AxisList(std::vector<AxisRef> axes) : vector(std::move(axes)) {}
};
// For each dimension of a tensor, the axes that split it: {"dp", {}, {"x", "y"}}.
using PartitionSpec = std::vector<AxisList>;
// Names and sizes, in order.
using AxisSizes = std::vector<std::pair<std::string, int64_t>>;

// Copies and views of a mesh share the names that `flatten` defines.
class Mesh {
 public:
  // `device_ids` fills `shape` in row-major order, and must hold each of `device_count` devices once.
  // `names` is empty or has one name an axis.
  Mesh(const Shape& device_ids, const Shape& shape, const std::vector<std::string>& names, int64_t device_count);
  // One size may be -1, and then takes the devices that are left.
  static Mesh of_sizes(const AxisSizes& sizes, int64_t device_count);
  // Axis i has size dcn[i] * ici[i]; its `ici` part stays among `devices_per_host` consecutive devices.
  static Mesh hybrid(const Shape& ici, Shape dcn, const std::vector<std::string>& names, int64_t device_count,
                     int64_t devices_per_host);

  Shape shape() const;
  int64_t size() const { return product(shape()); }
  // Empty if the axes have no names.
  std::vector<std::string> names() const;
  // In row-major order. A view gives the devices whose index on every other axis is 0.
  Shape device_ids() const;
  // Whether a spec may use the name: it is an axis of this mesh, or was flattened from such axes.
  bool knows(const std::string& name) const { return find(name).has_value(); }

  Mesh view(const std::vector<AxisRef>& refs) const;
  Mesh flatten(const std::vector<AxisRef>& refs, const std::optional<std::string>& name) const;
  Mesh unflatten(const AxisRef& ref, const AxisSizes& sizes) const;

  // These refuse bad input in the name of `caller`.
  Axes axes(const std::vector<AxisRef>& refs, const std::string& caller) const;
  std::vector<Axes> axes(const PartitionSpec& spec, const Shape& shape, const std::string& caller) const;
  Sharding sharding(const PartitionSpec& spec, const Shape& shape, const std::string& caller) const;

  std::string to_string() const;
  bool operator==(const Mesh& other) const { return order_ == other.order_ && axes_ == other.axes_; }

 private:
  struct NamedAxis {
    std::string name;
    Axes digits;
    // The axes of the root mesh that it is made of, which tells axes of size 1 apart.
    std::vector<std::string> sources;

    bool operator==(const NamedAxis&) const = default;
  };
  struct Family;

  std::optional<NamedAxis> find(const std::string& name) const;
  NamedAxis resolve(const AxisRef& ref, const std::string& caller) const;
  std::vector<NamedAxis> resolve_distinct(const std::vector<AxisRef>& refs, const std::string& caller) const;
  Mesh with_axes(std::vector<NamedAxis> axes) const;

  const DeviceOrder* order_ = nullptr;
  std::vector<NamedAxis> axes_;
  std::shared_ptr<Family> family_;
};

// For reports: the names of the axes that these are made of, major first, in the first mesh that has such axes.
std::vector<std::string> name_axes(const Axes& axes, const std::vector<Mesh>& meshes);

// As Python would write it: "('dp', None, ('x', 'y'))".
std::string to_string(const PartitionSpec& spec);

}  // namespace plait
