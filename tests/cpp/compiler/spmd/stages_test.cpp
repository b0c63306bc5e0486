#include "compiler/spmd/stages.h"

#include "compiler/spmd/partition.h"
#include "graph_text.h"

namespace plait::testing {
namespace {

Graph placed(std::string_view text) {
  const Graph graph = graph_of(text);
  return place_on_stages(partition(graph, propagate(graph)), graph);
}

TEST(Stages, AnActivationIsSentWhereAConstraintSaysAndALossToEveryStage) {
  expect_graph(placed(R"(
    %x: f32[4, 4] = input
    %w0: f32[4, 4] parameter constraint([_, _] at 0{2:1}) = input
    %w1: f32[4, 4] parameter constraint([_, _] at 1{2:1}) = input
    %a: f32[4, 4] = aten::mm(%x, mat2=%w0)
    %hinted: f32[4, 4] constraint([_, _] at 1{2:1}, open) = plait::constrain(%a)
    %b: f32[4, 4] = aten::mm(%hinted, mat2=%w1)
    %loss: f32[] = aten::sum(%b)
    return %loss)"),
               R"(
    %x: f32[4, 4] [_, _] = input
    %w0: f32[4, 4] [_, _] at 0{2:1} parameter = input
    %w1: f32[4, 4] [_, _] at 1{2:1} parameter = input
    %a: f32[4, 4] [_, _] at 0{2:1} = aten::mm(%x, mat2=%w0)
    %sent: f32[4, 4] [_, _] at 1{2:1} = plait::reshard(%a, by=collective_permute({2:1}))
    %b: f32[4, 4] [_, _] at 1{2:1} = aten::mm(%sent, mat2=%w1)
    %loss: f32[] [] at 1{2:1} constraint([]) = aten::sum(%b)
    %spread: f32[] = plait::reshard(%loss, by=collective_permute({2:1}))
    return %spread)");
}

TEST(Stages, ATiedWeightIsSentAsAShardAndGatheredWhereItIsUsed) {
  expect_graph(placed(R"(
    %x: f32[4, 4] constraint([4{2:1}, _] at 1{2:2}, data={2:1}) = input
    %w: f32[4, 4] parameter constraint([4{2:1}, _] at 0{2:2}) = input
    %y: f32[4, 4] = aten::mm(%x, mat2=%w)
    return %y)"),
               R"(
    %x: f32[4, 4] [4{2:1}, _] at 1{2:2} = input
    %w: f32[4, 4] [4{2:1}, _] at 0{2:2} parameter = input
    %sent: f32[4, 4] [4{2:1}, _] at 1{2:2} parameter = plait::reshard(%w, by=collective_permute({2:2}))
    %whole: f32[4, 4] [_, _] at 1{2:2} parameter = plait::reshard(%sent, by=all_gather({2:1}, concat_dim=0))
    %y: f32[4, 4] [4{2:1}, _] at 1{2:2} = aten::mm(%x, mat2=%whole)
    return %y)");
}

TEST(Stages, AMaskIsMadeOnlyOnTheStageThatUsesIt) {
  expect_graph(placed(R"(
    %x: f32[4] constraint([_] at 1{2:1}) = input
    %mask: f32[4] = plait::full(value=$0)
    %y: f32[4] = aten::mul.Tensor(%x, other=%mask) pointwise
    return %y)"),
               R"(
    %x: f32[4] [_] at 1{2:1} = input
    %mask: f32[4] [_] at 1{2:1} = plait::full(value=$0)
    %y: f32[4] [_] at 1{2:1} = aten::mul.Tensor(%x, other=%mask) pointwise
    return %y)");
}

}  // namespace
}  // namespace plait::testing
