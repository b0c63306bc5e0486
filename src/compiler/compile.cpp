#include "compiler/compile.h"

#include <cstdlib>
#include <iostream>

#include "compiler/lower/checks.h"
#include "compiler/lower/pipeline.h"
#include "compiler/lower/slice_sums.h"
#include "compiler/spmd/decompose.h"
#include "compiler/spmd/partition.h"
#include "compiler/spmd/simplify.h"
#include "compiler/spmd/stages.h"

namespace plait {
namespace {

Graph checked(const char* stage, Graph graph) {
  if (std::getenv("PLAIT_DUMP") != nullptr) std::cerr << "# " << stage << "\n" << to_string(graph) << "\n";
  verify(graph);
  return graph;
}

Graph prepared(Graph program) { return insert_checks(add_slices_in_place(std::move(program))); }

}  // namespace

Graph distribute(Graph graph) {
  graph = simplify(checked("recorded", std::move(graph)));
  ShardingAssignment assignment = propagate(graph);
  // A decomposition changes what propagates, and may hold ops that need decomposing in their turn.
  while (std::optional<Graph> simpler = decompose(graph, assignment)) {
    graph = checked("decomposed", simplify(std::move(*simpler)));
    assignment = propagate(graph);
  }
  Graph program = checked("partitioned", partition(graph, assignment));
  if (!has_stages(graph)) return program;
  return checked("pipelined", interleave_microbatches(place_on_stages(program, graph)));
}

MemoryPlan lower(Graph program, const Target& target, const MemoryLimits& limits,
                 const std::vector<bool>& donated) {
  MemoryPlan plan = plan_memory(prepared(std::move(program)), target, limits, donated);
  plan.schedule.graph = checked("optimised", std::move(plan.schedule.graph));
  return plan;
}

Schedule compile(Graph graph, const Target& target) {
  Schedule made = plan_memory(prepared(distribute(std::move(graph))), target).schedule;
  made.graph = checked("optimised", std::move(made.graph));
  return made;
}

}  // namespace plait
