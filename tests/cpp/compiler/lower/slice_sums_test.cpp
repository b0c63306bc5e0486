#include "compiler/lower/slice_sums.h"

#include "compiler/spmd/simplify.h"
#include "graph_text.h"

namespace plait::testing {
namespace {

std::string sum_padded_with(const std::string& value) {
  return R"(
    %sum: f32[8, 4] [_, _] = input
    %g: f32[1, 4] [_, _] = input
    %fill: f32[8, 4] [_, _] = plait::full(value=)" +
         value + R"() backward
    %padded: f32[8, 4] [_, _] = plait::update_slice(%fill!, update=%g, steps=[1, 1], start0=$1) backward
    %next: f32[8, 4] [_, _] = aten::add_.Tensor(%sum!, other=%padded) pointwise backward
    return %next)";
}

TEST(SliceSums, AGradientIsAddedToItsOwnPart) {
  expect_graph(simplify(add_slices_in_place(graph_of(sum_padded_with("0")))), R"(
    %sum: f32[8, 4] [_, _] = input
    %g: f32[1, 4] [_, _] = input
    %part: f32[1, 4] [_, _] = plait::slice(%sum, steps=[1, 1], start0=$1) backward
    %added: f32[1, 4] [_, _] = aten::add_.Tensor(%part!, other=%g) pointwise backward
    %next: f32[8, 4] [_, _] = plait::update_slice(%sum!, update=%added, steps=[1, 1], start0=$1) backward
    return %next)");
}

TEST(SliceSums, PaddingThatMayNotBeZeroStays) {
  expect_graph(add_slices_in_place(graph_of(sum_padded_with("$0"))), sum_padded_with("$0"));
}

}  // namespace
}  // namespace plait::testing
