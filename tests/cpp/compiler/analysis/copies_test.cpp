#include "compiler/analysis/copies.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

TEST(Copies, OnlyAReshapeAcrossPermutedDimensionsCopies) {
  const Graph program = graph_of(R"(
    %x: f32[2, 3, 4] [_, _, _] = input
    %a: f32[3, 2, 4] [_, _, _] = plait::permute(%x, dims=[1, 0, 2])
    %b: f32[3, 2, 2, 2] [_, _, _, _] = plait::reshape(%a)
    %c: f32[6, 4] [_, _] = plait::reshape(%a)
    %d: f32[24] [_] = plait::reshape(%c)
    return %b, %d)");
  EXPECT_EQ(follow_strides(program).copies, (std::vector{false, false, true, false}));
}

}  // namespace
}  // namespace plait::testing
