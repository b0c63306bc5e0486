#include "bindings/bindings.h"
#include "sharding/groups.h"
#include "sharding/hlo.h"
#include "sharding/mesh.h"

namespace py = pybind11;

namespace plait {

void bind_meshes(py::module_& module) {
  py::class_<Mesh>(module, "Mesh")
      .def(py::init<const Shape&, const Shape&, const std::vector<std::string>&, int64_t>())
      .def_static("of_sizes", &Mesh::of_sizes)
      .def_static("hybrid", &Mesh::hybrid)
      .def("shape", &Mesh::shape)
      .def("names", &Mesh::names)
      .def("device_ids", &Mesh::device_ids)
      .def("knows", &Mesh::knows)
      .def("view", &Mesh::view)
      .def("flatten", &Mesh::flatten)
      .def("unflatten", &Mesh::unflatten)
      .def("sharding", &Mesh::sharding)
      .def("groups", [](const Mesh& mesh, const std::vector<AxisRef>& axes, int64_t device_count,
                        const std::string& caller) { return groups_along(mesh.axes(axes, caller), device_count); })
      .def("equals", &Mesh::operator==)
      .def("__repr__", &Mesh::to_string);

  py::class_<TileGrid>(module, "TileGrid")
      .def_readonly("tiles", &TileGrid::tiles)
      .def_readonly("devices", &TileGrid::devices)
      .def("replicas", &TileGrid::replicas);

  py::class_<Sharding>(module, "Sharding")
      .def("hlo", &to_hlo)
      .def("hlo_iota", &to_hlo_iota)
      .def("grid", &tile_grid);

  module.def("parse_hlo", &parse_hlo);
  module.def("tile_range", [](int64_t size, int64_t tiles, int64_t index) {
    const Range range = tile_range(size, tiles, index);
    return std::pair{range.start, range.stop};
  });
}

}  // namespace plait
