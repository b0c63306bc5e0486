#include "compiler/lower/checks.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

TEST(Checks, TwoUsesOfTheSameIdsShareACheck) {
  expect_graph(insert_checks(graph_of(R"(
    %w: f32[10, 4] [_, _] = input
    %ids: i64[6] [_] = input
    %a: f32[6, 4] [_, _] = aten::embedding(weight=%w, indices=%ids)
    %b: f32[6, 4] [_, _] = aten::embedding(weight=%w, indices=%ids)
    return %a, %b)")),
               R"(
    %0: f32[10, 4] [_, _] = input
    %1: i64[6] [_] = input
    %2: i64[6] [_] = plait::check(%1, least=0, greatest=9, ignored=0, message="index out of range in self", is_index_error=True) may_fail
    %3: f32[6, 4] [_, _] = aten::embedding(weight=%0, indices=%2)
    %4: f32[6, 4] [_, _] = aten::embedding(weight=%0, indices=%2)
    return %3, %4)");
}

TEST(Checks, IdsThatTheRecorderHasSeenNeedNone) {
  const char* text = R"(
    %w: f32[10, 4] [_, _] = input
    %ids: i64[6] [_] = input
    %a: f32[6, 4] [_, _] = aten::embedding(weight=%w, indices=%ids) in_bounds
    return %a)";
  expect_graph(insert_checks(graph_of(text)), text);
}

}  // namespace
}  // namespace plait::testing
