// The parts of the module plait._C.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ir/location.h"
#include "sharding/mesh.h"

template <>
struct pybind11::detail::type_caster<plait::AxisList> : list_caster<plait::AxisList, plait::AxisRef> {};

namespace plait {

void bind_meshes(pybind11::module_& module);
void bind_runtime(pybind11::module_& module);
void bind_tensors(pybind11::module_& module);
void bind_compiled(pybind11::module_& module);
void bind_planning(pybind11::module_& module);

// Called once, with the GIL, before `current_python_line`.
void prepare_python_lines();
// The innermost Python line on this thread that is not PyTorch's or plait's, preferring one outside any
// installed package. Takes the GIL.
Location current_python_line();

}  // namespace plait
