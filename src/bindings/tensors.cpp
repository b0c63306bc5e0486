#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "api/annotations.h"
#include "api/per_device.h"
#include "api/runtime.h"
#include "bindings/bindings.h"
#include "device/generator.h"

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
  if (!start_runtime(devices, backend)) return false;
  prepare_python_lines();
  Engine::get().locate = current_python_line;
  if (interruptible && Engine::get().peers() != nullptr) Peers::end_waits_on_interrupt();
  return true;
}

auto metrics() {
  const Report report = Engine::get().report();
  const Shape& received = report.counts.bytes_received;
  return std::tuple{report.compiles,           report.executions,
                    report.counts.collectives, received.empty() ? 0 : std::ranges::max(received),
                    report.peak_bytes,         report.counts.gathered_ops};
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
  module.def("stop", released(stop_runtime));
  // A Python function could not do this, since a pending signal is raised as it is entered.
  module.def("show_exception",
             [](const py::function& show, const py::function& interrupted, const py::args& error) {
               const bool was_interrupted = PyErr_CheckSignals() != 0;
               PyErr_Clear();
               (was_interrupted ? interrupted : show)(*error);
             });
  module.def("process_index", [] { return topology().process; });
  module.def("process_count", [] { return topology().process_count; });
  module.def("local_gpus", local_gpus);
  module.def("link_gpus", link_gpus);
  module.def("share_text", released(share_text));
  module.def("in_forked_child", in_forked_child);
  module.def("device_count", released(device_count));
  module.def("sync", released<void, bool>(plait::sync));
  module.def("metrics", released(metrics));
  module.def("reset_metrics", released(+[] { Engine::get().reset_report(); }));
  module.def("default_generator", [] { return default_generator(); });

  module.def("mark_sharding", released(mark_sharding));
  module.def("mark_sharding_with_gradients", released(mark_sharding_with_gradients));
  module.def("clear_sharding", released(clear_sharding));
  module.def("is_annotated", released(is_annotated));
  module.def("has_content", released(has_content));
  module.def("shard_parameter", released(shard_parameter));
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

  module.def("is_per_device", released(is_per_device));
  module.def("to_per_device", released(to_per_device));
  module.def("from_per_device", released(from_per_device));
  module.def("all_gather", released(all_gather));
  module.def("all_reduce", released(all_reduce));
  module.def("reduce_scatter", released(reduce_scatter));
  module.def("all_to_all", released(all_to_all));
  module.def("collective_permute", released(collective_permute));
  module.def("axis_index", released(axis_index));
}

}  // namespace plait
