#include "bindings/bindings.h"

PYBIND11_MODULE(_C, module) {
  plait::bind_meshes(module);
  plait::bind_runtime(module);
  plait::bind_tensors(module);
  plait::bind_compiled(module);
  plait::bind_planning(module);
}
