#include "compiler/memory/loops.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

Loops in_two_tiles(const Graph& program) {
  const std::vector<bool> allowed(program.nodes.size(), true);
  return {program, split_in_time(program, {0}, 1, allowed, {kOuterTime, 2}, kCpu)};
}

TEST(Loops, AResultWithoutTheRowsIsAddedUpInFloat32) {
  const Graph program = graph_of(R"(
    %x: bf16[8, 4] [_, _] = input
    %w: bf16[4, 6] [_, _] parameter = input
    %y: bf16[8, 6] [_, _] = aten::mm(%x, mat2=%w)
    %t: bf16[6, 8] [_, _] = plait::permute(%y, dims=[1, 0])
    %d: bf16[6, 6] [_, _] = aten::mm(%t, mat2=%y)
    return %d)");
  expect_graph(in_two_tiles(program).write(Target().cluster).value_or(Rewritten{}).program, R"(
    %x: bf16[8, 4] [_, _] = input
    %w: bf16[4, 6] [_, _] parameter = input
    %x0: bf16[8, 4] [8{2:4294967296}, _] = plait::take_tile(%x)
    %y0: bf16[8, 6] [8{2:4294967296}, _] = aten::mm(%x0, mat2=%w)
    %t0: bf16[6, 8] [_, 8{2:4294967296}] = plait::permute(%y0, dims=[1, 0])
    %d0: f32[6, 6] [_, _] = aten::mm(%t0, mat2=%y0)
    %x1: bf16[8, 4] [8{2:4294967296}, _] = plait::take_tile(%x) tile=4294967296
    %y1: bf16[8, 6] [8{2:4294967296}, _] = aten::mm(%x1, mat2=%w) tile=4294967296
    %t1: bf16[6, 8] [_, 8{2:4294967296}] = plait::permute(%y1, dims=[1, 0]) tile=4294967296
    %d1: f32[6, 6] [_, _] = plait::add_matmul(%d0!, mat1=%t1, mat2=%y1) tile=4294967296
    %d: bf16[6, 6] [_, _] = plait::convert(%d1) tile=4294967296
    return %d)");
}

TEST(Loops, ANodeThatNeedsAllTheTilesBeginsAnotherLoop) {
  const Graph program = graph_of(R"(
    %x: f32[8, 4] [8{2:1}, _] = input
    %y: f32[8, 4] [8{2:1}, _] = aten::exp(%x) pointwise
    %part: f32[4] [_] sum{2:1} = aten::sum.dim_IntList(%y, dim=[0])
    %total: f32[4] [_] = plait::reshard(%part, by=all_reduce({2:1}))
    %z: f32[8, 4] [8{2:1}, _] = aten::div.Tensor(%y, other=%total) pointwise
    return %z)");
  const Loops loops = in_two_tiles(program);
  EXPECT_EQ(loops.count(), 2);
  EXPECT_EQ(loops.largest_spill(), 16);
}

}  // namespace
}  // namespace plait::testing
