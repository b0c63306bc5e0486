#include "compiler/lower/ragged_matmuls.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

constexpr const char* kLogitsAndGradients = R"(
    %x: bf16[16, 8] [_, _] = input
    %w: bf16[8, 1025] [_, _] = input
    %y: bf16[16, 1025] [_, _] = aten::mm(%x, mat2=%w)
    %wt: bf16[1025, 8] [_, _] = plait::permute(%w, dims=[1, 0])
    %dx: bf16[16, 8] [_, _] = aten::mm(%y, mat2=%wt)
    %yt: bf16[1025, 16] [_, _] = plait::permute(%y, dims=[1, 0])
    %dw: bf16[1025, 8] [_, _] = aten::mm(%yt, mat2=%x)
    return %dx, %dw)";

TEST(RaggedMatmuls, EachIsCutAlongItsLongRows) {
  expect_graph(split_ragged_matmuls(graph_of(kLogitsAndGradients), 8), R"(
    %0: bf16[16, 8] [_, _] = input
    %1: bf16[8, 1025] [_, _] = input
    %2: bf16[16, 1025] [_, _] = plait::mm_bulk(mat1=%0, mat2=%1, dim=1, unit=8)
    %3: bf16[16, 1025] [_, _] = plait::mm_rest(mat1=%0, mat2=%1, dim=1, unit=8, out=%2!)
    %4: bf16[1025, 8] [_, _] = plait::permute(%1, dims=[1, 0])
    %bulk: f32[16, 8] [_, _] = plait::mm_bulk(mat1=%3, mat2=%4, dim=2, unit=8)
    %sum: f32[16, 8] [_, _] = plait::mm_rest(mat1=%3, mat2=%4, dim=2, unit=8, out=%bulk!)
    %dx: bf16[16, 8] [_, _] = plait::convert(%sum)
    %yt: bf16[1025, 16] [_, _] = plait::permute(%3, dims=[1, 0])
    %part: bf16[1025, 8] [_, _] = plait::mm_bulk(mat1=%yt, mat2=%0, dim=0, unit=8)
    %dw: bf16[1025, 8] [_, _] = plait::mm_rest(mat1=%yt, mat2=%0, dim=0, unit=8, out=%part!)
    return %dx, %dw)");
}

TEST(RaggedMatmuls, WithoutAUnitNoneIsRagged) {
  expect_graph(split_ragged_matmuls(graph_of(kLogitsAndGradients), 1), kLogitsAndGradients);
}

}  // namespace
}  // namespace plait::testing
