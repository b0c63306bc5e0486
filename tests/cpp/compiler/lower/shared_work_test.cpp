#include "compiler/lower/shared_work.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

constexpr const char* kLargeMatmul = R"(
    %x: f32[512, 256] [512{2:2}, _] = input
    %w: f32[256, 256] [_, _] = input
    %y: f32[512, 256] [512{2:2}, _] = aten::mm(%x, mat2=%w)
    return %y)";

TEST(SharedWork, ReplicasEachComputeSomeRowsAndCopyTheOthers) {
  expect_graph(share_replicated_matmuls(graph_of(kLargeMatmul), {{1, 4}}), R"(
    %x: f32[512, 256] [512{2:2}, _] = input
    %w: f32[256, 256] [_, _] = input
    %rows: f32[512, 256] [512{4:1}, _] = plait::reshard(%x, by=none({}))
    %part: f32[512, 256] [512{4:1}, _] = aten::mm(%rows, mat2=%w)
    %y: f32[512, 256] [512{2:2}, _] = plait::reshard(%part, by=none({2:1}, concat_dim=0))
    return %y)");
}

TEST(SharedWork, DevicesThatShareNoMemoryRepeatTheWork) {
  expect_graph(share_replicated_matmuls(graph_of(kLargeMatmul), {}), kLargeMatmul);
}

TEST(SharedWork, ASmallMatmulIsRepeated) {
  const char* small = R"(
    %x: f32[64, 64] [_, _] = input
    %y: f32[64, 64] [_, _] = aten::mm(%x, mat2=%x)
    return %y)";
  expect_graph(share_replicated_matmuls(graph_of(small), {{1, 4}}), small);
}

}  // namespace
}  // namespace plait::testing
