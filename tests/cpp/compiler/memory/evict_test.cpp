#include "compiler/memory/evict.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

constexpr int64_t kTensor = int64_t{256} * 256 * 4;

constexpr const char* kChain = R"(
    %x: f32[256, 256] [_, _] = input
    %a: f32[256, 256] [_, _] = aten::exp(%x) pointwise
    %b: f32[256, 256] [_, _] = aten::mm(%a, mat2=%x)
    %c: f32[256, 256] [_, _] = aten::mm(%b, mat2=%x)
    %d: f32[] [] = aten::sum(%c)
    %e: f32[256, 256] [_, _] = aten::mul.Tensor(%a, other=%d) pointwise
    return %e)";

Evicted evicted(const char* text, int64_t tensors) {
  return evict(graph_of(text), {false}, {-1}, {tensors * kTensor + 64, 0}, Target().cluster);
}

TEST(Evict, WhatFitsStaysAsItIs) {
  const Evicted made = evicted(kChain, 4);
  expect_graph(made.program, kChain);
  EXPECT_TRUE(made.savings.empty());
}

TEST(Evict, TheCheapTensorIsMadeAgainForItsNextReader) {
  const Evicted made = evicted(kChain, 3);
  expect_graph(made.program, R"(
    %x: f32[256, 256] [_, _] = input
    %a: f32[256, 256] [_, _] = aten::exp(%x) pointwise
    %b: f32[256, 256] [_, _] = aten::mm(%a, mat2=%x)
    %c: f32[256, 256] [_, _] = aten::mm(%b, mat2=%x)
    %d: f32[] [] = aten::sum(%c)
    %again: f32[256, 256] [_, _] = aten::exp(%x) pointwise
    %e: f32[256, 256] [_, _] = aten::mul.Tensor(%again, other=%d) pointwise
    return %e)");
  ASSERT_EQ(made.savings.size(), 1);
  EXPECT_EQ(made.savings[0].op, "aten::exp");
}

TEST(Evict, ItSaysWhenItCouldNotKeepToTheBudget) { EXPECT_GE(evicted(kChain, 2).peak_bytes, 3 * kTensor); }

TEST(Evict, StateComesFromTheHostAndGoesBackThere) {
  const Graph program = graph_of(R"(
    %x: f32[256, 256] [_, _] = input
    %m: f32[256, 256] [_, _] = input
    %a: f32[256, 256] [_, _] = aten::mm(%x, mat2=%x)
    %b: f32[256, 256] [_, _] = aten::mm(%a, mat2=%x)
    %next: f32[256, 256] [_, _] = aten::add_.Tensor(%m!, other=%b) pointwise updates_parameter
    return %next)");
  const Budget budget{3 * kTensor + kCuda.scratch_bytes, 4 * kTensor};
  expect_graph(evict(program, {true, true}, {-1, program.outputs[0]}, budget, Target(kCuda).cluster).program, R"(
    %x: f32[256, 256] [_, _] = input
    %home: f32[256, 256] [_, _] on_host = input
    %a: f32[256, 256] [_, _] = aten::mm(%x, mat2=%x)
    %b: f32[256, 256] [_, _] = aten::mm(%a, mat2=%x)
    %m: f32[256, 256] [_, _] = plait::reload(%home)
    %next: f32[256, 256] [_, _] = aten::add_.Tensor(%m!, other=%b) pointwise updates_parameter
    %back: f32[256, 256] [_, _] on_host = plait::offload(%next, out=%home!)
    return %back)");
}

}  // namespace
}  // namespace plait::testing
