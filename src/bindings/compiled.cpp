#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "device/record/capture.h"

namespace plait {
namespace {

namespace py = pybind11;

// A Python function of tensors and integers, which gives a sequence of the same, and of Nones.
class CompiledGraph {
 public:
  explicit CompiledGraph(py::object function) : function_(std::move(function)) {}

  py::object call(const py::list& arguments) {
    HANDLE_TH_ERRORS
    std::vector<at::Tensor> inputs;
    Key numbers;
    for (const py::handle argument : arguments) {
      if (THPVariable_CheckExact(argument.ptr())) {
        inputs.push_back(THPVariable_Unpack(argument.ptr()));
      } else if (PyLong_CheckExact(argument.ptr())) {
        numbers.push_back(argument.cast<int64_t>());
      } else {
        return py::none();
      }
    }
    const auto run = [&](const std::vector<at::Tensor>& stand_ins) {
      const py::gil_scoped_acquire gil;
      py::list given;
      auto next = stand_ins.begin();
      for (const py::handle argument : arguments)
        given.append(PyLong_Check(argument.ptr()) ? py::cast<py::object>(argument) : py::cast(*next++));
      return function_(*given).cast<CapturedFunction::Results>();
    };
    std::optional<CapturedFunction::Results> results;
    {
      const py::gil_scoped_release no_gil;
      results = captured_.call(run, inputs, numbers);
    }
    return py::cast(std::move(results));
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  py::object function_;
  CapturedFunction captured_;
};

}  // namespace

void bind_compiled(py::module_& module) {
  py::class_<CompiledGraph>(module, "CompiledGraph").def(py::init<py::object>()).def("call", &CompiledGraph::call);
}

}  // namespace plait
