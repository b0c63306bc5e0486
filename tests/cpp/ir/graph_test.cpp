#include <gtest/gtest.h>

#include "program.h"

namespace plait::testing {

TEST(Graph, PrintsItsNodesWithTheirLines) {
  Program p({{"x", 2}});
  const ValueId rows = p.data({4, 3}, {{"x"}, {}});
  p.graph.outputs = {p.mm(rows, p.weight({3, 5}, {{}, {}}))};
  p.graph.nodes[0].location = intern_location("train.py", 7);
  EXPECT_EQ(to_string(p.graph),
            "%0: f32[4, 3] placed [4{2:1}, _] = input\n"
            "%1: f32[3, 5] placed [_, _] = input\n"
            "%2: f32[4, 5] = aten::mm(%0, %1)  # train.py:7\n"
            "return %2\n");
}

TEST(Graph, TheVerifierFindsBrokenGraphs) {
  Program p({{"x", 2}});
  p.graph.outputs = {p.map("aten::exp", p.map("aten::sin", p.data({4, 4}, {{"x"}, {}})))};
  EXPECT_NO_THROW(verify(p.graph));

  Graph out_of_order = p.graph;
  std::swap(out_of_order.nodes[0], out_of_order.nodes[1]);
  EXPECT_THROW(verify(out_of_order), std::logic_error);

  Graph axis_used_twice = p.graph;
  axis_used_twice.values[1].sharding = Sharding::of_axes({4, 4}, {{{1, 2}}, {{1, 2}}});
  EXPECT_THROW(verify(axis_used_twice), std::logic_error);

  Graph unreduced = p.graph;
  unreduced.values[2].sharding = {{{}, {}}, {{1, 2}}};
  EXPECT_THROW(verify(unreduced), std::logic_error);
}

}  // namespace plait::testing
