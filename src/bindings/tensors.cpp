#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "api/annotations.h"
#include "api/runtime.h"
#include "bindings/bindings.h"
#include "device/generator.h"
#include "plait/plait.h"

template <>
struct pybind11::detail::type_caster<plait::DeviceGroups> : list_caster<plait::DeviceGroups, plait::Shape> {};

namespace py = pybind11;

namespace plait {
namespace {

// Lets go of the GIL, and turns PyTorch's errors and warnings into Python's.
template <typename Result, typename... Arguments>
auto released(Result (*function)(Arguments...)) {
  return [function](Arguments... arguments) {
    HANDLE_TH_ERRORS
    const py::gil_scoped_release no_gil;
    try {
      return function(std::forward<Arguments>(arguments)...);
    } catch (const std::invalid_argument& error) {
      TORCH_CHECK_VALUE(false, error.what());
    }
    END_HANDLE_TH_ERRORS_PYBIND
  };
}

bool start(std::optional<int64_t> devices, const py::function& connect, bool interruptible) {
  const auto backend = [&](double timeout) { return connect(timeout).cast<c10::intrusive_ptr<c10d::Backend>>(); };
  if (!use_spmd(devices, backend)) return false;
  prepare_python_lines();
  Engine::get().locate = current_python_line;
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

void stop(const std::string& failure) {
  if (!in_forked_child()) outlast_the_last_backward();
  stop_runtime(failure);
}

auto metrics_as_tuple() {
  const RuntimeMetrics now = metrics();
  return std::tuple{now.compiles,       now.executions, now.collectives,
                    now.bytes_received, now.peak_bytes, now.gathered_ops};
}

auto shards_of(const at::Tensor& tensor, ShardData wanted) {
  std::vector<std::tuple<std::optional<at::Tensor>, std::vector<std::pair<int64_t, int64_t>>, int64_t, int64_t>>
      shards;
  for (const LocalShard& shard : local_shards(tensor, wanted)) {
    std::vector<std::pair<int64_t, int64_t>> box;
    for (const Range& range : shard.indices) box.emplace_back(range.start, range.stop);
    shards.emplace_back(shard.data.defined() ? std::optional(shard.data) : std::nullopt, box, shard.device,
                        shard.replica_id);
  }
  return shards;
}

}  // namespace

void bind_tensors(py::module_& module) {
  module.def("start", start);
  module.def("stop", released(stop));
  // A Python function could not do this, since a pending signal is raised as it is entered.
  module.def("show_exception",
             [](const py::function& show, const py::function& interrupted, const py::args& error) {
               const bool was_interrupted = PyErr_CheckSignals() != 0;
               PyErr_Clear();
               (was_interrupted ? interrupted : show)(*error);
             });
  module.def("process_index", process_index);
  module.def("process_count", process_count);
  module.def("local_gpus", local_gpus);
  module.def("link_gpus", link_gpus);
  module.def("share_text", released(share_text));
  module.def("in_forked_child", in_forked_child);
  module.def("device_count", released(global_runtime_device_count));
  module.def("sync", released<void, bool>(plait::sync));
  module.def("metrics", released(metrics_as_tuple));
  module.def("reset_metrics", released(reset_metrics));
  module.def("default_generator", [] { return default_generator(); });

  module.def("mark_sharding", released(mark_sharding));
  module.def("mark_sharding_with_gradients", released(mark_sharding_with_gradients));
  module.def("clear_sharding", released(clear_sharding));
  module.def("is_annotated", released(is_annotated));
  module.def("has_content", released(has_content));
  module.def("shard_parameter", released(shard_parameter));
  module.def("fsdp_data_axes", fsdp_data_axes);
  module.def("shard_parameters", released(shard_parameters));
  module.def("with_hint", released(with_hint));
  module.def("shard_batch", released(shard_batch));
  module.def("sharding_of", released<std::optional<Sharding>, const at::Tensor&>(sharding_of));
  py::enum_<ShardData>(module, "ShardData")
      .value("all", ShardData::all)
      .value("first_replicas", ShardData::first_replicas)
      .value("none", ShardData::none);
  module.def("write_local_shards", released(write_local_shards));
  module.def("from_minibatch", released(from_minibatch));
  module.def("local_shards", released(shards_of));
  module.def("from_local_shards", released(from_local_shards));
  module.def("picture_of_tensor", released<Picture, const at::Tensor&, PictureOptions>(picture_of));
  module.def("picture_of_text", released<Picture, const std::string&, const PictureOptions&>(picture_of));

  module.def("is_per_device", released(is_per_device));
  module.def("to_per_device", released(enable_manual_sharding));
  module.def("from_per_device", released(disable_manual_sharding));
  module.def("all_gather", released(all_gather));
  module.def("all_reduce", released(all_reduce));
  module.def("reduce_scatter", released(reduce_scatter));
  module.def("all_to_all", released(all_to_all));
  module.def("collective_permute", released(collective_permute));
  module.def("axis_index", released(axis_index));
}

}  // namespace plait
