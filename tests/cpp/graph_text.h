// For tests that give a pass text and expect text. ir/parser.h describes the format.
#pragma once

#include <gtest/gtest.h>

#include "ir/parser.h"

namespace plait::testing {

// Parses and verifies.
inline Graph graph_of(std::string_view text) {
  Graph graph = parse_graph(text);
  verify(graph);
  return graph;
}

// With values numbered in the order in which they are made, and without origins or the constraints that only repeat
// an output's sharding.
inline std::string normal_text(const Graph& graph) {
  Graph normal;
  std::vector<ValueId> ids(graph.values.size(), -1);
  for (const ValueId id : graph.inputs) ids[id] = normal.add_input(graph.values[id]);
  for (Node node : graph.nodes) {
    for (ValueId& id : node.operands) id = ids[id];
    for (ValueId& id : node.results) id = ids[id] = normal.add_value(graph.values[id]);
    node.origin = static_cast<int>(normal.nodes.size());
    normal.nodes.push_back(std::move(node));
  }
  for (const ValueId id : graph.outputs) {
    Value& output = normal.values[normal.outputs.emplace_back(ids[id])];
    if (output.constraint && output.constraint->sharding == output.sharding) output.constraint = nullptr;
  }
  return to_string(normal);
}

// Verifies the graph, and compares it with the text but for what `normal_text` leaves out.
inline void expect_graph(const Graph& graph, std::string_view expected) {
  verify(graph);
  EXPECT_EQ(normal_text(graph), normal_text(parse_graph(expected)));
}

}  // namespace plait::testing
