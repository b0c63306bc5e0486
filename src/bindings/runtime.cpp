#include "api/runtime.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "bindings/bindings.h"
#include "bindings/released.h"
#include "device/torch/generator.h"
#include "runtime/threads.h"

namespace py = pybind11;

namespace plait {
namespace {

// Python's error is either in the exception or still set on the thread.
bool dismiss_unless_interrupt(const std::exception& error) {
  const py::gil_scoped_acquire gil;
  PyObject* type = PyErr_Occurred();
  if (const auto* kept = dynamic_cast<const py::error_already_set*>(&error)) type = kept->type().ptr();
  if (const auto* kept = dynamic_cast<const python_error*>(&error); kept != nullptr && kept->type != nullptr)
    type = kept->type;
  if (type != nullptr && PyErr_GivenExceptionMatches(type, PyExc_Exception) == 0) return false;
  PyErr_Clear();
  return true;
}

bool start(std::optional<int64_t> devices, const py::function& connect, bool interruptible) {
  const auto backend = [&](double timeout) { return connect(timeout).cast<c10::intrusive_ptr<c10d::Backend>>(); };
  if (!use_spmd(devices, backend)) return false;
  prepare_python_lines();
  Engine::get().locate = current_python_line;
  Engine::get().without_gil = [](c10::function_ref<void()> wait) {
    std::optional<py::gil_scoped_release> no_gil;
    if (PyGILState_Check() != 0) no_gil.emplace();
    wait();
  };
  Engine::get().check_signals = [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  Engine::get().dismiss = dismiss_unless_interrupt;
  if (interruptible && Engine::get().peers() != nullptr) Peers::end_waits_on_interrupt();
  return true;
}

// Autograd's thread lets go of a backward pass after its caller has gone on, and needs the GIL for that. If Python
// is ending by then, the process aborts. The thread is past that point once it has run another pass.
void outlast_the_last_backward() {
  const c10::InferenceMode normal_tensors(false);
  const at::Tensor leaf = at::empty({0}, device()).requires_grad_();
  leaf.backward(leaf.detach());
}

void stop(const std::string& failure, bool was_interrupted) {
  const auto outlast = c10::make_scope_exit([] {
    if (!in_forked_child()) outlast_the_last_backward();
  });
  stop_runtime(failure, was_interrupted);
}

auto metrics_as_tuple() {
  const RuntimeMetrics now = metrics();
  return std::tuple{now.compiles,   now.executions,   now.collectives, now.bytes_received,
                    now.peak_bytes, now.gathered_ops, now.host_ops};
}

}  // namespace

void bind_runtime(py::module_& module) {
  module.def("start", start);
  module.def("stop", released(stop));
  // A Python function could not do this, since a pending signal is raised as it is entered.
  module.def("show_exception",
             [](const py::function& show, const py::function& interrupted, const py::args& error) {
               const bool was_interrupted = PyErr_CheckSignals() != 0;
               PyErr_Clear();
               (was_interrupted ? interrupted : show)(*error);
             });
  module.def("fail_at_exit", fail_at_exit);
  module.def("process_index", process_index);
  module.def("process_count", process_count);
  module.def("devices_per_host", devices_per_host);
  module.def("default_device_count", released(default_device_count));
  module.def("launched_process_count", released(launched_process_count));
  module.def("local_gpus", local_gpus);
  module.def("link_gpus", link_gpus);
  module.def("share_text", released(share_text));
  module.def("in_forked_child", in_forked_child);
  module.def("device_count", released(global_runtime_device_count));
  module.def("sync", released<void, bool>(plait::sync));
  module.def("limit_memory", released(limit_memory));
  module.def("round_partials", released(round_partials));
  module.def("progress", released(+[] { return Engine::get().progress(); }));
  module.def("metrics", released(metrics_as_tuple));
  module.def("peak_bytes", released(+[] { return Engine::get().runtime().metrics().peak_bytes; }));
  module.def("reset_metrics", released(reset_metrics));
  module.def("default_generator", [] { return default_generator(); });
}

}  // namespace plait
