// A Python module that gives a CPU build of PyTorch two "CUDA" devices, to test plait's GPU path without a GPU.
//
// ATen's kernels are the CPU's, and plait's own are compiled for the host. The mock ends the process where a GPU
// would go wrong: on a race between streams, a read of device memory by the host, tensors of several devices in one
// op, a bad index, a stray or misaligned access, or a barrier that only some threads reach.
#include <torch/csrc/utils/pybind.h>

#include "install.h"
#include "nccl.h"
#include "settings.h"

namespace py = pybind11;

PYBIND11_MODULE(mock_cuda, module) {
  using mock::journal;
  using mock::Settings;

  auto& ops = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  mock::install_device(ops);
  mock::install_attention(ops);
  mock::install_grouped_mm(ops);
  mock::install_other_ops(ops);

  py::class_<Settings>(module, "Settings")
      .def_readwrite("architecture", &Settings::architecture)
      .def_readwrite("multiprocessors", &Settings::multiprocessors)
      .def_readwrite("prefers_cudnn", &Settings::prefers_cudnn)
      .def_readwrite("bmm_takes_gil", &Settings::bmm_takes_gil)
      .def_readwrite("edge_blocks", &Settings::edge_blocks);
  module.attr("settings") = py::cast(&mock::settings, py::return_value_policy::reference);

  module.def(
      "launches",
      [] {
        py::list names;
        for (const mock::Launch& launch : journal.launches()) names.append(launch.name);
        return names;
      },
      "The name of each kernel and copy since the last reset.");
  module.def(
      "layouts",
      [] {
        py::list entries;
        for (const mock::Launch& launch : journal.launches())
          entries.append(py::make_tuple(launch.name, launch.layouts));
        return entries;
      },
      "The launches, each with the layouts of its tensors if it is ATen's.");
  module.def(
      "waits", [] { return journal.waits(); }, "The reason and the thread's name for each wait of the host.");
  module.def("reset", [] { journal.reset(); }, "Forgets the launches and the waits.");

  module.def(
      "to_gpu",
      [](const at::Tensor& tensor, c10::DeviceIndex gpu) { return tensor.to(c10::Device(c10::kCUDA, gpu)); },
      py::arg("tensor"), py::arg("gpu") = 0, "Python's own `to` refuses CUDA in a CPU build.");
  module.def("nccl", [](c10::intrusive_ptr<c10d::Backend> gloo) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<mock::Nccl>(std::move(gloo));
  });
}
