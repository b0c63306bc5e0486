#include "compiler/compile.h"

#include <cstdlib>
#include <iostream>

#include "compiler/decompose.h"
#include "compiler/fuse.h"
#include "compiler/overlap.h"
#include "compiler/partition.h"
#include "compiler/pipeline.h"
#include "compiler/simplify.h"
#include "compiler/stages.h"

namespace plait {
namespace {

Graph checked(const char* stage, Graph graph) {
  if (std::getenv("PLAIT_DUMP") != nullptr) std::cerr << "# " << stage << "\n" << to_string(graph) << "\n";
  verify(graph);
  return graph;
}

}  // namespace

Graph compile(Graph graph, const Target& target) {
  graph = simplify(checked("recorded", std::move(graph)));
  Layouts layouts = propagate(graph);
  // A decomposition changes what propagates, and may hold ops that need decomposing in their turn.
  while (std::optional<Graph> simpler = decompose(graph, layouts)) {
    graph = checked("decomposed", simplify(std::move(*simpler)));
    layouts = propagate(graph);
  }
  Graph program = checked("partitioned", partition(graph, layouts));
  if (has_stages(graph)) program = checked("pipelined", interleave_microbatches(place_on_stages(program, graph)));
  graph = delay_reductions(std::move(program), target.bucket_bytes);
  return checked("optimised", target.fuses ? fuse(std::move(graph)) : std::move(graph));
}

}  // namespace plait
