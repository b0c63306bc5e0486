#include "compiler/lower/fusion/fuse.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

TEST(Fuse, ItRoundsWhereEagerPyTorchWould) {
  expect_graph(fuse(graph_of(R"(
    %x: bf16[4, 8] [_, _] = input
    %a: bf16[4, 8] [_, _] = aten::exp(%x) pointwise
    %b: f32[4, 8] [_, _] = plait::convert(%a)
    %c: f32[4] [_] = aten::sum.dim_IntList(%b, dim=[1], keepdim=False)
    return %c)"),
                    kCpu),
               R"(
    %0: bf16[4, 8] [_, _] = input
    %1: f32[4] [_] = plait::fused(inputs=(%0), bodies={rows 4; load:bf16[[0]] x 8; exp(0) x 8; round:bf16(1) x 8; row_sum(2); store:f32(3)[[0]]})
    return %1)");
}

TEST(Fuse, ItReadsThroughReshapesAndPermutationsOfRows) {
  expect_graph(fuse(graph_of(R"(
    %x: f32[6, 8] [_, _] = input
    %a: f32[6, 8] [_, _] = aten::exp(%x) pointwise
    %b: f32[2, 3, 8] [_, _, _] = plait::reshape(%a)
    %c: f32[3, 2, 8] [_, _, _] = plait::permute(%b, dims=[1, 0, 2])
    %d: f32[3, 2, 8] [_, _, _] = aten::neg(%c) pointwise
    return %d)"),
                    kCpu),
               R"(
    %0: f32[6, 8] [_, _] = input
    %1: f32[3, 2, 8] [_, _, _] = plait::fused(inputs=(%0), bodies={rows 3*2; load:f32[[1, 0]] x 8; exp(0) x 8; neg(1) x 8; store:f32(2)[[0],[1]] x 8})
    return %1)");
}

TEST(Fuse, ItReadsThroughSlicesAndConcatenations) {
  expect_graph(fuse(graph_of(R"(
    %x: f32[4, 8] [_, _] = input
    %a: f32[4, 8] [_, _] = aten::exp(%x) pointwise
    %b: f32[4, 3] [_, _] = plait::slice(%a, steps=[1, 1], start0=$0)
    %c: f32[4, 11] [_, _] = aten::cat(tensors=(%b, %x), dim=1)
    return %c)"),
                    kCpu),
               R"(
    %0: f32[4, 8] [_, _] = input
    %1: f32[4, 11] [_, _] = plait::fused(inputs=(%0), bodies={rows 4; load:f32[[0]] x 8; exp(0) x 8; $int scalar=0; slice(1,2) x 3; join(3,0) x 11; store:f32(4)[[0]] x 11})
    return %1)");
}

TEST(Fuse, ASumOverRowsSharesThePassThatMakesThem) {
  expect_graph(fuse(graph_of(R"(
    %x: f32[4, 8] [_, _] = input
    %w: f32[8, 8] [_, _] = input
    %a: f32[4, 8] [_, _] = aten::neg(%x) pointwise
    %b: f32[4, 8] [_, _] = aten::mm(%a, mat2=%w)
    %c: f32[8] [_] = aten::sum.dim_IntList(%a, dim=[0], keepdim=False)
    return %b, %c)"),
                    kCpu),
               R"(
    %0: f32[4, 8] [_, _] = input
    %1: f32[8, 8] [_, _] = input
    %2: f32[4, 8] [_, _], %3: f32[8] [_] = plait::fused(inputs=(%0), bodies={rows 4; load:f32[[0]] x 8; neg(0) x 8; store:f32(1)[[0]] x 8; column_sum:f32(1) x 8})
    %4: f32[4, 8] [_, _] = aten::mm(%2, mat2=%1)
    return %4, %3)");
}

TEST(Fuse, AReplicatedRowIsNotMadeByOnlyTheDeviceThatHasASplitOne) {
  const char* text = R"(
    %x: f32[1, 6] [_, _] = input
    %y: f32[1, 6] [1{2:1}, _] = input
    %a: f32[1, 6] [_, _] = aten::exp(%x) pointwise
    %b: f32[1, 6] [1{2:1}, _] = aten::mul.Tensor(%a, other=%y) pointwise
    return %a, %b)";
  expect_graph(fuse(graph_of(text), kCpu), text);
}

TEST(Fuse, Float64KeepsAtensKernels) {
  const char* text = R"(
    %x: f64[4] [_] = input
    %a: f64[4] [_] = aten::exp(%x) pointwise
    %b: f64[4] [_] = aten::neg(%a) pointwise
    return %b)";
  expect_graph(fuse(graph_of(text), kCpu), text);
}

constexpr const char* kSideBySide = R"(
    %x: f32[4] [4{2:1}] = input
    %y: f32[2, 6] [_, 6{2:1}] = input
    %a: f32[4] [4{2:1}] = aten::exp(%x) pointwise
    %b: f32[2, 6] [_, 6{2:1}] = aten::exp(%y) pointwise
    %c: f32[4] [4{2:1}] = aten::sqrt(%a) pointwise
    %d: f32[2, 6] [_, 6{2:1}] = aten::sqrt(%b) pointwise
    return %c, %d)";

TEST(Fuse, ChainsThatWereRecordedSideBySideAreFusedApart) {
  expect_graph(fuse(graph_of(kSideBySide), kCpu), R"(
    %0: f32[4] [4{2:1}] = input
    %1: f32[2, 6] [_, 6{2:1}] = input
    %2: f32[4] [4{2:1}] = plait::fused(inputs=(%0), bodies={rows _; load:f32 x 4{2:1}; exp(0) x 4{2:1}; sqrt(1) x 4{2:1}; store:f32(2) x 4{2:1}})
    %3: f32[2, 6] [_, 6{2:1}] = plait::fused(inputs=(%1), bodies={rows 2; load:f32[[0]] x 6{2:1}; exp(0) x 6{2:1}; sqrt(1) x 6{2:1}; store:f32(2)[[0]] x 6{2:1}})
    return %2, %3)");
}

TEST(Batch, OnAGpuChainsOfOneStructureShareALaunch) {
  expect_graph(fuse(graph_of(kSideBySide), kCuda), R"(
    %0: f32[4] [4{2:1}] = input
    %1: f32[2, 6] [_, 6{2:1}] = input
    %2: f32[4] [4{2:1}], %3: f32[2, 6] [_, 6{2:1}] = plait::fused(inputs=(%0, %1), bodies={rows _; load:f32 x 4{2:1}; exp(0) x 4{2:1}; sqrt(1) x 4{2:1}; store:f32(2) x 4{2:1} & rows 2; load:f32[[0]] x 6{2:1}; exp(0) x 6{2:1}; sqrt(1) x 6{2:1}; store:f32(2)[[0]] x 6{2:1}})
    return %2, %3)");
}

TEST(Recompute, OnAGpuACheapValueIsNotStoredForALaterGroup) {
  expect_graph(fuse(graph_of(R"(
    %x: f32[8, 8] [_, _] = input
    %a: f32[8, 8] [_, _] = aten::sigmoid(%x) pointwise
    %b: f32[8, 8] [_, _] = aten::mul.Tensor(%a, other=%x) pointwise
    %c: f32[8, 8] [_, _] = aten::mm(%b, mat2=%b)
    %d: f32[8, 8] [_, _] = aten::mul.Tensor(%c, other=%a) pointwise
    return %d)"),
                    kCuda),
               R"(
    %0: f32[8, 8] [_, _] = input
    %1: f32[8, 8] [_, _] = plait::fused(inputs=(%0), bodies={rows 8; load:f32[[0]] x 8; sigmoid(0) x 8; mul(1,0) x 8; store:f32(2)[[0]] x 8})
    %2: f32[8, 8] [_, _] = aten::mm(%1, mat2=%1)
    %3: f32[8, 8] [_, _] = plait::fused(inputs=(%0, %2), bodies={rows 8; load:f32[[0]] x 8; sigmoid(0) x 8; load:f32[[0]] x 8; mul(2,1) x 8; store:f32(3)[[0]] x 8})
    return %3)");
}

}  // namespace
}  // namespace plait::testing
