#include "bindings/bindings.h"
#include "sharding/groups.h"
#include "sharding/hlo.h"
#include "sharding/picture.h"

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
      .def_readonly("devices", &TileGrid::devices);
  module.def("parse_hlo", &parse_hlo);

  py::class_<Sharding>(module, "Sharding")
      .def("hlo", &to_hlo)
      .def("hlo_iota", &to_hlo_iota)
      .def("grid", &tile_grid);

  py::class_<PictureOptions>(module, "PictureOptions")
      .def(py::init<double, int64_t, int64_t, std::optional<int64_t>>());
  py::class_<PictureCell>(module, "PictureCell")
      .def_readonly("lines", &PictureCell::lines)
      .def_readonly("tile", &PictureCell::tile);
  py::class_<PictureTable>(module, "PictureTable")
      .def_readonly("title", &PictureTable::title)
      .def_readonly("width", &PictureTable::width)
      .def_readonly("margin", &PictureTable::margin)
      .def_readonly("rows", &PictureTable::rows);
}

}  // namespace plait
