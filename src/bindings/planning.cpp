// What python/plait/planning needs: rehearsals, estimates, traces and automatic sharding. _C.pyi describes the
// results.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bindings/bindings.h"
#include "compiler/blame.h"
#include "compiler/estimate.h"
#include "device/recorder.h"
#include "sharding/mesh.h"

namespace plait {
namespace {

namespace py = pybind11;
using namespace py::literals;

// For a lambda, which may use the GIL again for its result.
template <typename Function>
auto without_gil(const Function& function) {
  HANDLE_TH_ERRORS
  const py::gil_scoped_release no_gil;
  try {
    return function();
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK_VALUE(false, error.what());
  }
  END_HANDLE_TH_ERRORS_PYBIND
}

// The names of the mesh's axes that these are made of, major first. Nothing if they are not made of those.
std::optional<std::vector<std::string>> names_of(const Axes& axes, const Mesh& mesh) {
  std::vector<std::string> names;
  Axes covered;
  for (const Axis& digit : axes) {
    for (int64_t a = 0; a < std::ssize(mesh.shape()); ++a) {
      const Axes own = mesh.axes({a}, "explain");
      const std::string name = mesh.names().empty() ? std::to_string(a) : mesh.names()[a];
      if (own.empty() || independent(own, Axes{digit}) || std::ranges::count(names, name) > 0) continue;
      names.push_back(name);
      covered = covered + own;
    }
  }
  return as_set(covered) == as_set(axes) ? std::optional(names) : std::nullopt;
}

// The first mesh that has names for them decides.
std::vector<std::string> name_axes(const Axes& axes, const std::vector<Mesh>& meshes) {
  for (const Mesh& mesh : meshes) {
    if (auto names = names_of(axes, mesh)) return *names;
  }
  return axes.empty() ? std::vector<std::string>{} : std::vector{to_string(axes)};
}

py::dict describe(const Sharding& sharding, const std::vector<Mesh>& meshes) {
  std::vector<std::vector<std::string>> spec;
  for (const Tiling& tiling : sharding.dims) spec.push_back(name_axes(axes_of(tiling), meshes));
  return py::dict("spec"_a = spec,
                  "stage"_a = sharding.stage.is_everywhere() ? std::nullopt : std::optional(sharding.stage.index));
}

py::dict describe(const Graph& program, const Node& node) {
  return py::dict("op"_a = node.call->op, "line"_a = line_of(node.location), "module"_a = module_of(node.location),
                  "gathered"_a = node.gathered, "flops"_a = flops_of(program, node));
}

// Autograd adds up gradients at no line of its own. Such a node takes the line and the module of its last operand.
Graph with_every_line(Graph program) {
  std::vector<Location> made_at(program.values.size(), Location::unknown);
  for (Node& node : program.nodes) {
    for (size_t i = node.operands.size(); i-- > 0 && node.location == Location::unknown;)
      node.location = made_at[node.operands[i]];
    for (const ValueId id : node.results) made_at[id] = node.location;
  }
  return program;
}

py::list stages_of(const Estimate& estimated) {
  py::list stages;
  for (const Estimate::OfStage& each : estimated.stages) {
    stages.append(py::dict("index"_a = each.stage.index, "busy_seconds"_a = each.busy_seconds,
                           "flops"_a = each.flops, "bytes_received"_a = each.bytes_received,
                           "input_bytes"_a = each.input_bytes, "output_bytes"_a = each.output_bytes,
                           "peak_bytes"_a = each.peak_bytes));
  }
  return stages;
}

py::dict estimate_program(const RehearsedProgram& rehearsed, const Cluster& cluster,
                          const std::vector<Mesh>& meshes, bool with_events) {
  const Graph program = with_every_line(finish(rehearsed.program, target_for(cluster)));
  const Estimate estimated = estimate(program, rehearsed.donated, cluster);
  py::list events;
  Blame blame(rehearsed.program);
  for (size_t e = 0; with_events && e < estimated.events.size(); ++e) {
    const Estimate::Event& event = estimated.events[e];
    const Node& node = program.nodes[event.node];
    py::dict entry = describe(program, node);
    entry.attr("update")("node"_a = event.node, "stage"_a = event.stage, "start"_a = event.start,
                         "seconds"_a = event.seconds, "bytes_in_use"_a = event.bytes_in_use,
                         "collective"_a = py::none());
    if (ops::is_collective(*node.call)) {
      const Traffic traffic = traffic_of(program, node);
      const Value& source = program.values[node.operands[0]];
      std::vector<std::string> annotations;
      for (const Location line : blame.annotations_behind(node.operands[0], node.results[0], traffic.axes))
        annotations.push_back(line_of(line));
      entry["collective"] = py::dict(
          "kind"_a = traffic.kind, "axes"_a = name_axes(traffic.axes, meshes), "bytes"_a = traffic.bytes_received,
          "type"_a = to_string(source.type), "source"_a = describe(source.sharding, meshes),
          "target"_a = describe(program.values[node.results[0]].sharding, meshes), "annotations"_a = annotations);
    }
    events.append(entry);
  }
  return py::dict("seconds"_a = estimated.seconds, "nodes"_a = program.nodes.size(),
                  "recorded_ops"_a = rehearsed.recorded.nodes.size(), "stages"_a = stages_of(estimated),
                  "events"_a = events);
}

py::list needless(const RehearsedProgram& rehearsed, const Cluster& cluster) {
  py::list lines;
  for (const NeedlessAnnotation& found :
       without_gil([&] { return needless_annotations(rehearsed.recorded, rehearsed.donated, cluster); }))
    lines.append(py::dict("line"_a = line_of(found.line), "bytes_saved"_a = found.bytes_saved,
                          "seconds_saved"_a = found.seconds_saved));
  return lines;
}

// By tensor; None for one whose present value the program does not read.
py::list inputs_of(const RehearsedProgram& rehearsed, const std::vector<at::Tensor>& tensors,
                   const std::vector<Mesh>& meshes) {
  std::unordered_map<const Lazy*, ValueId> ids;
  for (size_t i = 0; i < rehearsed.inputs.size(); ++i) ids[rehearsed.inputs[i].get()] = rehearsed.program.inputs[i];
  const std::vector<const Lazy*> values = without_gil([&] {
    const Recorder lock;
    std::vector<const Lazy*> held;
    for (const at::Tensor& tensor : tensors)
      held.push_back(is_plait(tensor) ? cell_of(tensor).content().value.get() : nullptr);
    return held;
  });
  py::list found;
  for (const Lazy* value : values) {
    if (!ids.contains(value)) {
      found.append(py::none());
      continue;
    }
    const Value& input = rehearsed.program.values[ids[value]];
    py::dict entry = describe(input.sharding, meshes);
    entry.attr("update")(
        "sharding"_a = plain(input.sharding, input.type.shape), "local_bytes"_a = local_bytes(input),
        "annotation"_a =
            input.annotated_at == Location::unknown ? std::nullopt : std::optional(line_of(input.annotated_at)));
    found.append(entry);
  }
  return found;
}

// On a device: the inputs that are there already.
int64_t resident_bytes(const RehearsedProgram& rehearsed) {
  int64_t bytes = 0;
  for (size_t i = 0; i < rehearsed.inputs.size(); ++i) {
    const Value& input = rehearsed.program.values[rehearsed.program.inputs[i]];
    if (rehearsed.inputs[i]->buffer && input.sharding.stage.has(0)) bytes += local_bytes(input);
  }
  return bytes;
}

py::tuple end_trace() {
  const std::shared_ptr<Trace> trace = without_gil([] { return Engine::get().exchange_trace(nullptr); });
  const auto microseconds = [](auto duration) {
    return std::chrono::duration<double, std::micro>(duration).count();
  };
  py::list events;
  for (const TraceEvent& event : trace->events) {
    events.append(py::make_tuple(event.name, event.is_collective, line_of(event.location), event.device,
                                 microseconds(event.start.time_since_epoch()),
                                 microseconds(event.end - event.start)));
  }
  return py::make_tuple(events, trace->dropped);
}

}  // namespace

void bind_planning(py::module_& module) {
  py::class_<Cluster>(module, "Cluster")
      .def(py::init<int64_t, int64_t, int64_t, double, double, double, double, double, double, double, double,
                    bool>(),
           py::kw_only(), "devices"_a, "devices_per_host"_a, "memory_bytes"_a, "flops"_a, "half_flops"_a,
           "memory_bandwidth"_a, "link_bandwidth"_a, "network_bandwidth"_a, "kernel_latency"_a, "link_latency"_a,
           "network_latency"_a, "has_gpus"_a);
  py::class_<RehearsedProgram>(module, "Program")
      .def("estimate", estimate_program)
      .def("needless_annotations", needless)
      .def("inputs_of", inputs_of)
      .def("resident_bytes", resident_bytes);
  module.def("begin_rehearsal", [] { without_gil([] { Engine::get().begin_rehearsal(); }); });
  module.def("end_rehearsal", [] { return without_gil([] { return Engine::get().end_rehearsal(); }); });
  module.def("enter_module",
             [](const std::string& name) { without_gil([&] { Engine::get().enter_module(name); }); });
  module.def("begin_trace", [] { without_gil([] { Engine::get().exchange_trace(std::make_shared<Trace>()); }); });
  module.def("end_trace", end_trace);
  module.def("choose_shardings", [](const Mesh& mesh, const Cluster& cluster) {
    AutoSharding options{{}, cluster};
    for (int64_t a = 0; a < std::ssize(mesh.shape()); ++a) {
      if (mesh.shape()[a] > 1) options.axes.push_back(mesh.axes({a}, "use_spmd"));
    }
    without_gil([&] { Engine::get().choose_shardings(std::move(options)); });
  });
}

}  // namespace plait
