#include "compiler/spmd/partition.h"
#include "graph_text.h"

namespace plait::testing {
namespace {

Graph partitioned(std::string_view text, bool rounds_partials = false) {
  Graph graph = graph_of(text);
  graph.rounds_partials = rounds_partials;
  return partition(graph, propagate(graph));
}

constexpr const char* kDot = R"(
    %x: bf16[8] constraint([8{2:1}]) = input
    %y: bf16[] = aten::dot(%x, tensor=%x)
    return %y)";

TEST(Widen, APartialSumIsFloat32UntilItsReduction) {
  expect_graph(partitioned(kDot), R"(
    %x: bf16[8] [8{2:1}] = input
    %a: f32[8] [8{2:1}] = plait::convert(%x)
    %b: f32[8] [8{2:1}] = plait::convert(%x)
    %part: f32[] [] sum{2:1} = aten::dot(%a, tensor=%b)
    %y: bf16[] [] = plait::reshard(%part, by=all_reduce({2:1}))
    return %y)");
}

TEST(Widen, TheUserMayChooseToRoundIt) {
  expect_graph(partitioned(kDot, /*rounds_partials=*/true), R"(
    %x: bf16[8] [8{2:1}] = input
    %part: bf16[] [] sum{2:1} = aten::dot(%x, tensor=%x)
    %y: bf16[] [] = plait::reshard(%part, by=all_reduce({2:1}))
    return %y)");
}

TEST(Widen, AMatmulKeepsItsOperandsAndOnlyTheFirstHalfOfAnAllReduceIsWide) {
  expect_graph(partitioned(R"(
    %x: bf16[256, 256] constraint([_, 256{4:1}]) = input
    %w: bf16[256, 256] constraint([256{4:1}, _]) = input
    %y: bf16[256, 256] = aten::mm(%x, mat2=%w)
    return %y)"),
               R"(
    %x: bf16[256, 256] [_, 256{4:1}] = input
    %w: bf16[256, 256] [256{4:1}, _] = input
    %part: f32[256, 256] [_, _] sum{4:1} = aten::mm(%x, mat2=%w)
    %rows: bf16[256, 256] [256{4:1}, _] = plait::reshard(%part, by=all_reduce({4:1}, split_dim=0, half=scatter))
    %y: bf16[256, 256] [_, _] = plait::reshard(%rows, by=all_reduce({4:1}, concat_dim=0, half=gather))
    return %y)");
}

TEST(Widen, RowsThatOneDeviceGivesNeedNoWidening) {
  expect_graph(partitioned(R"(
    %table: bf16[8, 4] constraint([8{2:1}, _]) = input
    %ids: i64[3] = input
    %y: bf16[3, 4] = aten::embedding(weight=%table, indices=%ids)
    return %y)"),
               R"(
    %table: bf16[8, 4] [8{2:1}, _] = input
    %ids: i64[3] [_] = input
    %part: bf16[3, 4] [_, _] sum{2:1} = aten::embedding(weight=%table, indices=%ids) may_fail
    %y: bf16[3, 4] [_, _] = plait::reshard(%part, by=all_reduce({2:1}))
    return %y)");
}

}  // namespace
}  // namespace plait::testing
