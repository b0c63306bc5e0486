#include "compiler/spmd/simplify.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

TEST(Simplify, MergesEqualViewsButNotOpsThatCompute) {
  expect_graph(simplify(graph_of(R"(
    %x: f32[2, 4] = input
    %a: f32[4, 2] = plait::permute(%x, dims=[1, 0])
    %b: f32[4, 2] = plait::permute(%x, dims=[1, 0])
    %c: f32[4, 2] = aten::exp(%a)
    %d: f32[4, 2] = aten::exp(%b)
    return %b, %c, %d)")),
               R"(
    %x: f32[2, 4] = input
    %a: f32[4, 2] = plait::permute(%x, dims=[1, 0])
    %c: f32[4, 2] = aten::exp(%a)
    %d: f32[4, 2] = aten::exp(%a)
    return %a, %c, %d)");
}

TEST(Simplify, DropsWhatNothingReadsButKeepsAssertions) {
  expect_graph(simplify(graph_of(R"(
    %x: f32[] = input
    %unread: f32[] = aten::exp(%x)
    %also_unread: f32[] = aten::sin(%unread)
    %bad: bool[] = aten::isnan(%x)
    aten::_assert_async(%bad)
    return %x)")),
               R"(
    %x: f32[] = input
    %bad: bool[] = aten::isnan(%x)
    aten::_assert_async(%bad)
    return %x)");
}

}  // namespace
}  // namespace plait::testing
