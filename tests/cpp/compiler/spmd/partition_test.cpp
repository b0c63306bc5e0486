#include "compiler/spmd/partition.h"

#include <algorithm>

#include "base/message.h"
#include "graph_text.h"

namespace plait::testing {
namespace {

Graph partitioned(std::string_view text) {
  const Graph graph = graph_of(text);
  return partition(graph, propagate(graph));
}

TEST(Partition, AWeightThatIsSplitOnADataAxisIsGathered) {
  expect_graph(partitioned(R"(
    %x: f32[4, 64] constraint([4{4:1}, _], data={4:1}) = input
    %w: f32[64, 64] parameter constraint([_, 64{4:1}]) = input
    %y: f32[4, 64] = aten::mm(%x, mat2=%w)
    return %y)"),
               R"(
    %x: f32[4, 64] [4{4:1}, _] = input
    %w: f32[64, 64] [_, 64{4:1}] parameter = input
    %whole: f32[64, 64] [_, _] parameter = plait::reshard(%w, by=all_gather({4:1}, concat_dim=1))
    %y: f32[4, 64] [4{4:1}, _] = aten::mm(%x, mat2=%whole)
    return %y)");
}

TEST(Partition, AnOutputTellsTheNextGraphItsShardingAndDataAxes) {
  const Graph program = partitioned(R"(
    %x: f32[4, 6] constraint([4{2:2}, 6{2:1}], data={2:2}) = input
    %y: f32[4, 6] = aten::exp(%x) pointwise
    return %y)");
  EXPECT_EQ(to_string(program, program.nodes.at(0)),
            "%1: f32[4, 6] [4{2:2}, 6{2:1}] constraint([4{2:2}, 6{2:1}], data={2:2}) = aten::exp(%0)");
}

TEST(Partition, PartialSumsAreAddedUpBeforeTheyAreReduced) {
  expect_graph(partitioned(R"(
    %x: f32[4, 8] constraint([_, 8{2:1}]) = input
    %w: f32[8, 6] constraint([8{2:1}, _]) = input
    %a: f32[4, 6] = aten::mm(%x, mat2=%w)
    %b: f32[4, 6] = aten::mm(%x, mat2=%w)
    %sum: f32[4, 6] = aten::add.Tensor(%a, other=%b) pointwise
    %flat: f32[24] = plait::reshape(%sum)
    %y: f32[24] = aten::exp(%flat) pointwise
    return %y)"),
               R"(
    %x: f32[4, 8] [_, 8{2:1}] = input
    %w: f32[8, 6] [8{2:1}, _] = input
    %a: f32[4, 6] [_, _] sum{2:1} = aten::mm(%x, mat2=%w)
    %b: f32[4, 6] [_, _] sum{2:1} = aten::mm(%x, mat2=%w)
    %sum: f32[4, 6] [_, _] sum{2:1} = aten::add.Tensor(%a, other=%b) pointwise
    %flat: f32[24] [_] sum{2:1} = plait::reshape(%sum)
    %reduced: f32[24] [_] = plait::reshard(%flat, by=all_reduce({2:1}))
    %y: f32[24] [_] = aten::exp(%reduced) pointwise
    return %y)");
}

TEST(Partition, ASumThatIsWantedSplitIsScattered) {
  expect_graph(partitioned(R"(
    %x: f32[8, 6] constraint([8{2:1}, _], data={2:1}) = input
    %sum: f32[6] = aten::sum.dim_IntList(%x, dim=[0])
    %y: f32[6] constraint([6{2:1}]) = plait::constrain(%sum)
    return %y)"),
               R"(
    %x: f32[8, 6] [8{2:1}, _] = input
    %sum: f32[6] [_] sum{2:1} = aten::sum.dim_IntList(%x, dim=[0])
    %y: f32[6] [6{2:1}] = plait::reshard(%sum, by=reduce_scatter({2:1}, split_dim=0))
    return %y)");
}

TEST(Partition, MergingUnevenlySplitDimensionsAndPartingThemMovesNothing) {
  expect_graph(partitioned(R"(
    %x: f32[5, 16] constraint([5{3:2}, 16{2:1}]) = input
    %flat: f32[80] = plait::reshape(%x)
    %y: f32[5, 16] = plait::reshape(%flat)
    return %y)"),
               R"(
    %x: f32[5, 16] [5{3:2}, 16{2:1}] = input
    %flat: f32[80] [5{3:2}*16{2:1}] = plait::reshape(%x)
    %y: f32[5, 16] [5{3:2}, 16{2:1}] = plait::reshape(%flat)
    return %y)");
}

TEST(Partition, AnOpWithoutARuleRunsGathered) {
  expect_graph(partitioned(R"(
    %x: f32[4, 4] constraint([4{2:1}, _]) = input
    %y: f32[] = aten::trace(%x)
    return %y)"),
               R"(
    %x: f32[4, 4] [4{2:1}, _] = input
    %whole: f32[4, 4] [_, _] = plait::reshard(%x, by=all_gather({2:1}, concat_dim=0))
    %y: f32[] = aten::trace(%whole) may_fail gathered
    return %y)");
}

TEST(Partition, AGatheredWeightIsNotKeptForAUseMuchLater) {
  for (const int distance : {1, 100}) {
    std::string text = R"(
      %0: f32[4, 8] constraint([4{2:1}, _], data={2:1}) = input
      %1: f32[8, 8] parameter constraint([8{2:1}, _]) = input
      %2: f32[4, 8] = aten::mm(%0, mat2=%1)
    )";
    for (int i = 2; i < 2 + distance; ++i)
      text += concat("%", i + 1, ": f32[4, 8] = aten::sin(%", i, ") pointwise\n");
    const Graph program =
        partitioned(concat(text, "%y: f32[4, 8] = aten::mm(%", 2 + distance, ", mat2=%1)\nreturn %y"));
    EXPECT_EQ(std::ranges::count_if(program.nodes, collective_of), distance == 1 ? 1 : 2);
  }
}

}  // namespace
}  // namespace plait::testing
