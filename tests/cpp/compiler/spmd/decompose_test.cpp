#include "compiler/spmd/decompose.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

std::optional<Graph> decomposed_softmax(const std::string& dim) {
  const Graph graph = graph_of(R"(
    %x: f32[4, 6] constraint([_, 6{2:1}]) = input
    %y: f32[4, 6] = aten::_softmax(%x, half_to_float=False, dim=)" +
                               dim + ")\nreturn %y");
  return decompose(graph, propagate(graph));
}

TEST(Decompose, ASoftmaxOverWholeRowsKeepsItsKernel) { EXPECT_FALSE(decomposed_softmax("0").has_value()); }

TEST(Decompose, ASoftmaxOverSplitRowsBecomesTwoReductions) {
  expect_graph(decomposed_softmax("1").value_or(Graph{}), R"(
    %x: f32[4, 6] constraint([_, 6{2:1}]) = input
    %max: f32[4, 1] = aten::amax(%x, dim=[1], keepdim=True)
    %shifted: f32[4, 6] = aten::sub.Tensor(%x, other=%max) pointwise
    %exp: f32[4, 6] = aten::exp(%shifted) pointwise
    %sum: f32[4, 1] = aten::sum.dim_IntList(%exp, dim=[1], keepdim=True)
    %p: f32[4, 6] = aten::div.Tensor(%exp, other=%sum) pointwise
    %y: f32[4, 6] = plait::reshape(%p)
    return %y)");
}

TEST(Decompose, AMeanOfHalvesIsAddedUpInFloat32) {
  const Graph graph = graph_of(R"(
    %x: bf16[6] constraint([6{2:1}]) = input
    %y: bf16[1] = aten::mean.dim(%x, dim=[0], keepdim=True)
    return %y)");
  expect_graph(decompose(graph, propagate(graph)).value_or(Graph{}), R"(
    %x: bf16[6] constraint([6{2:1}]) = input
    %wide: f32[6] = plait::convert(%x)
    %sum: f32[1] = aten::sum.dim_IntList(%wide, dim=[0], keepdim=True)
    %mean: f32[1] = aten::div.Scalar(%sum, other=6.0) pointwise
    %narrow: bf16[1] = plait::convert(%mean)
    %y: bf16[1] = plait::reshape(%narrow)
    return %y)");
}

}  // namespace
}  // namespace plait::testing
