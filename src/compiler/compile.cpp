#include "compiler/compile.h"

#include <cstdlib>
#include <iostream>

#include "compiler/lower/fuse.h"
#include "compiler/lower/overlap.h"
#include "compiler/lower/pipeline.h"
#include "compiler/lower/shared_work.h"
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

}  // namespace

// A message between processes costs about as much as sending 2 MiB. Within one it costs nothing.
Target Target::of(int64_t devices_per_process, bool several_processes, bool has_gpus) {
  return {several_processes ? 2 << 20 : 0, !has_gpus, joined({{1, has_gpus ? 1 : devices_per_process}})};
}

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

Graph finish(Graph program, const Target& target) {
  program = delay_reductions(std::move(program), target.bucket_bytes);
  if (target.fuses) program = fuse(std::move(program));
  return checked("optimised", share_replicated_matmuls(std::move(program), target.shared_memory));
}

}  // namespace plait
