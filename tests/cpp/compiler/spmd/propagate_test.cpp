#include "compiler/spmd/propagate.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

// A line a node: the shardings that it needs, and those that it makes.
std::string propagated(std::string_view text) {
  const Graph graph = graph_of(text);
  const ShardingAssignment assignment = propagate(graph);
  std::string lines;
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    for (int i = 0; i < std::ssize(graph.nodes[n].operands); ++i)
      lines += to_string(assignment.operand_sharding(graph, n, i)) + " ";
    lines += "-> " + to_string(assignment.result_sharding(graph, n, 0)) + "\n";
  }
  return lines;
}

TEST(Propagate, TheBatchKeepsADataAxisFromAWeight) {
  EXPECT_EQ(propagated(R"(
    %x: f32[4, 64] constraint([4{4:1}, _], data={4:1}) = input
    %w: f32[64, 64] parameter constraint([_, 64{4:1}]) = input
    %y: f32[4, 64] = aten::mm(%x, mat2=%w)
    return %y)"),
            "[4{4:1}, _] [_, _] -> [4{4:1}, _]\n");
}

TEST(Propagate, ALargeTableKeepsItsAxisFromAFewIds) {
  EXPECT_EQ(propagated(R"(
    %ids: i64[8] constraint([8{4:1}], data={4:1}) = input
    %table: f32[4096, 64] parameter constraint([4096{4:1}, _]) = input
    %y: f32[8, 64] = aten::embedding(weight=%table, indices=%ids)
    return %y)"),
            "[4096{4:1}, _] [_] -> [_, _] sum{4:1}\n");
}

TEST(Propagate, OnAnyOtherAxisTheWeightWinsOverALargerTensor) {
  EXPECT_EQ(propagated(R"(
    %x: f32[512, 8] constraint([_, 8{4:1}]) = input
    %w: f32[8, 8] parameter constraint([_, 8{4:1}]) = input
    %y: f32[512, 8] = aten::mm(%x, mat2=%w)
    return %y)"),
            "[_, _] [_, 8{4:1}] -> [_, 8{4:1}]\n");
}

TEST(Propagate, ASplitContractionLeavesAPartialSum) {
  EXPECT_EQ(propagated(R"(
    %x: f32[4, 8] = input
    %w: f32[8, 6] parameter constraint([8{2:1}, _]) = input
    %y: f32[4, 6] = aten::mm(%x, mat2=%w)
    return %y)"),
            "[_, 8{2:1}] [8{2:1}, _] -> [_, _] sum{2:1}\n");
}

TEST(Propagate, AConstraintSpreadsBackward) {
  EXPECT_EQ(propagated(R"(
    %w: f32[4, 6] parameter = input
    %t: f32[6, 4] = plait::permute(%w, dims=[1, 0])
    %y: f32[6, 4] constraint([6{2:1}, _]) = plait::constrain(%t)
    return %y)"),
            "[_, 6{2:1}] -> [6{2:1}, _]\n"
            "[6{2:1}, _] -> [6{2:1}, _]\n");
}

TEST(Propagate, OnlyAnOpenConstraintIsSplitFurther) {
  EXPECT_EQ(propagated(R"(
    %x: f32[4, 6] constraint([4{2:2}, 6{2:1}]) = input
    %open: f32[4, 6] constraint([4{2:2}, _], open) = plait::constrain(%x)
    %closed: f32[4, 6] constraint([4{2:2}, _]) = plait::constrain(%x)
    return %open, %closed)"),
            "[4{2:2}, 6{2:1}] -> [4{2:2}, 6{2:1}]\n"
            "[4{2:2}, _] -> [4{2:2}, _]\n");
}

TEST(Propagate, AConstantWhoseUsersDisagreeIsMadeWhole) {
  EXPECT_EQ(propagated(R"(
    %rows: f32[4, 4] constraint([4{2:1}, _]) = input
    %columns: f32[4, 4] constraint([_, 4{2:1}]) = input
    %ones: f32[4, 4] = plait::full(value=$0)
    %a: f32[4, 4] = aten::add.Tensor(%rows, other=%ones) pointwise
    %b: f32[4, 4] = aten::add.Tensor(%columns, other=%ones) pointwise
    return %a, %b)"),
            "-> [_, _]\n"
            "[4{2:1}, _] [4{2:1}, _] -> [4{2:1}, _]\n"
            "[_, 4{2:1}] [_, 4{2:1}] -> [_, 4{2:1}]\n");
}

}  // namespace
}  // namespace plait::testing
