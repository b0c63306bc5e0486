// Dry runs, estimates and traces, as the dicts and tuples that python/plait/planning reads.
#include "api/planning.h"

#include "bindings/bindings.h"
#include "bindings/released.h"
#include "compiler/analysis/blame.h"
#include "compiler/analysis/collectives.h"
#include "compiler/analysis/estimate.h"
#include "compiler/compile.h"
#include "runtime/cpu/matmul.h"

namespace plait {
namespace {

namespace py = pybind11;
using namespace py::literals;

py::dict describe(const Sharding& sharding, const std::vector<Mesh>& meshes) {
  std::vector<std::vector<std::string>> spec;
  for (const Tiling& tiling : sharding.dims) spec.push_back(name_axes(axes_of(tiling), meshes));
  return py::dict("spec"_a = spec,
                  "stage"_a = sharding.stage.is_everywhere() ? std::nullopt : std::optional(sharding.stage.index));
}

py::dict describe(const Node& node) {
  return py::dict("op"_a = node.call->op, "line"_a = to_string(node.location),
                  "module"_a = to_string(node.scope.module), "gathered"_a = node.gathered);
}

py::list stages_of(const Estimate& estimated) {
  py::list stages;
  for (const Estimate::OfStage& each : estimated.stages) {
    stages.append(py::dict("index"_a = each.stage.index, "bytes_received"_a = each.bytes_received,
                           "input_bytes"_a = each.input_bytes, "output_bytes"_a = each.output_bytes,
                           "peak_bytes"_a = each.peak_bytes));
  }
  return stages;
}

py::list collectives_of(const Graph& program, Blame blame, const std::vector<Mesh>& meshes) {
  py::list collectives;
  for (const auto& [n, result, traffic] : list_collectives(program)) {
    const Node& node = program.nodes[n];
    const Value& source = program.values[node.operands[0]];
    std::vector<std::string> annotations;
    for (const Location line : blame.annotations_behind(node.operands[0], node.results[0], traffic.axes))
      annotations.push_back(to_string(line));
    py::dict entry = describe(node);
    entry.attr("update")("kind"_a = to_string(traffic.kind), "axes"_a = name_axes(traffic.axes, meshes),
                         "bytes"_a = traffic.bytes_received, "type"_a = to_string(source.type),
                         "source"_a = describe(source.sharding, meshes),
                         "target"_a = describe(program.values[result].sharding, meshes),
                         "annotations"_a = annotations);
    collectives.append(entry);
  }
  return collectives;
}

py::list savings_of(const MemoryPlan& plan) {
  py::list savings;
  for (const Saving& saving : plan.savings) {
    savings.append(py::dict("kind"_a = to_string(saving.kind), "op"_a = saving.op,
                            "line"_a = to_string(saving.location), "module"_a = to_string(saving.module),
                            "bytes"_a = saving.bytes, "seconds"_a = saving.seconds, "tiles"_a = saving.tiles));
  }
  return savings;
}

py::dict estimate_program(const PlannedProgram& planned, const Cluster& cluster, const std::vector<Mesh>& meshes,
                          bool with_events, int64_t held_bytes) {
  MemoryPlan plan = lower(planned.program, Target(cluster),
                          {cluster.memory_bytes, cluster.host_memory_bytes, held_bytes}, planned.donated);
  Schedule& schedule = plan.schedule;
  const Graph& program = schedule.graph = with_every_line(std::move(schedule.graph));
  const Estimate estimated = estimate(program, schedule.order, planned.donated, cluster);
  py::list events;
  for (size_t e = 0; with_events && e < estimated.events.size(); ++e) {
    const Estimate::Event& event = estimated.events[e];
    const Node& node = program.nodes[event.node];
    py::dict entry = describe(node);
    entry.attr("update")("node"_a = event.node, "stage"_a = event.stage, "start"_a = event.start,
                         "seconds"_a = event.seconds, "bytes_in_use"_a = event.bytes_in_use,
                         "bytes_moved"_a = event.bytes_moved, "collective"_a = py::none());
    if (collective_of(node) != nullptr) {
      const Traffic traffic = traffic_of(program, node);
      entry["collective"] = py::dict("kind"_a = to_string(traffic.kind), "bytes"_a = traffic.bytes_received);
    }
    events.append(entry);
  }
  return py::dict(
      "seconds"_a = estimated.seconds, "nodes"_a = program.nodes.size(), "stages"_a = stages_of(estimated),
      "events"_a = events,
      "host_bytes"_a = estimated.most(&Estimate::OfStage::host_bytes) + (plan.offloads_idle ? held_bytes : 0),
      "offloads_idle"_a = plan.offloads_idle, "savings"_a = savings_of(plan),
      "refusal"_a = plan.refusal.empty() ? std::nullopt : std::optional(plan.refusal),
      "collectives"_a = with_events ? collectives_of(program, Blame(planned.program), meshes) : py::list());
}

py::list needless(const PlannedProgram& planned, const Cluster& cluster) {
  py::list lines;
  for (const NeedlessAnnotation& found : released(needless_annotations)(planned.recorded, planned.donated, cluster))
    lines.append(py::dict("line"_a = to_string(found.line), "bytes_saved"_a = found.bytes_saved));
  return lines;
}

// By tensor; None for one whose present value the program does not read.
py::list inputs_of(const PlannedProgram& planned, const std::vector<at::Tensor>& tensors,
                   const std::vector<Mesh>& meshes) {
  py::list found;
  for (const Value* each : released(inputs_for)(planned, tensors)) {
    if (each == nullptr) {
      found.append(py::none());
      continue;
    }
    const Value& input = *each;
    py::dict entry = describe(input.sharding, meshes);
    entry.attr("update")(
        "sharding"_a = plain(input.sharding, input.type.shape), "local_bytes"_a = local_bytes(input),
        "annotation"_a =
            input.annotated_at == Location::unknown ? std::nullopt : std::optional(to_string(input.annotated_at)));
    found.append(entry);
  }
  return found;
}

py::tuple events_of_trace() {
  const std::shared_ptr<Profile> trace = released(end_trace)();
  const auto microseconds = [](auto duration) {
    return std::chrono::duration<double, std::micro>(duration).count();
  };
  py::list events;
  for (const ProfileEvent& event : trace->events) {
    events.append(py::make_tuple(event.name, event.is_collective, to_string(event.location), event.device,
                                 microseconds(event.start.time_since_epoch()),
                                 microseconds(event.end - event.start)));
  }
  return py::make_tuple(events, trace->dropped);
}

}  // namespace

void bind_planning(py::module_& module) {
  py::class_<Cluster>(module, "Cluster")
      .def(py::init([](int64_t devices, int64_t per_host, int64_t memory, double flops, double half_flops,
                       double bandwidth, double link, double network, double kernel_latency, double link_latency,
                       double network_latency, bool has_gpus, int64_t host_memory, double host_bandwidth) {
             return Cluster{devices,      per_host,        memory,
                            flops,        half_flops,      bandwidth,
                            link,         network,         kernel_latency,
                            link_latency, network_latency, has_gpus ? &kCuda : &kCpu,
                            host_memory,  host_bandwidth};
           }),
           py::kw_only(), "devices"_a, "devices_per_host"_a, "memory_bytes"_a, "flops"_a, "half_flops"_a,
           "memory_bandwidth"_a, "link_bandwidth"_a, "network_bandwidth"_a, "kernel_latency"_a, "link_latency"_a,
           "network_latency"_a, "has_gpus"_a, "host_memory_bytes"_a, "host_bandwidth"_a);
  py::class_<PlannedProgram>(module, "Program")
      .def("estimate", estimate_program)
      .def("needless_annotations", needless)
      .def("inputs_of", inputs_of)
      .def("resident_bytes", resident_bytes);
  module.def("begin_dry_run", released(begin_dry_run));
  module.def("end_dry_run", released(end_dry_run));
  module.def("enter_module", released(enter_module));
  module.def("matmul_rate", released(matmul_rate));
  module.def("begin_trace", released(begin_trace));
  module.def("end_trace", events_of_trace);
  module.def("choose_shardings", released(use_automatic_sharding));
}

}  // namespace plait
