#include "compiler/autoshard/choose.h"

#include "base/message.h"
#include "graph_text.h"

namespace plait::testing {
namespace {

// Two layers on `rows` rows, with weights of 4 MiB each, for four devices.
Graph chosen(int64_t rows, int64_t memory_bytes, const std::string& first_weight = "") {
  const std::string hidden = concat(": f32[", rows, ", 1024] = ");
  const Graph graph = graph_of(concat("%x", hidden, "input\n", "%up: f32[1024, 1024] parameter ", first_weight,
                                      " = input\n", "%down: f32[1024, 1024] parameter = input\n", "%a", hidden,
                                      "aten::mm(%x, mat2=%up)\n", "%b", hidden, "aten::relu(%a) pointwise\n", "%y",
                                      hidden, "aten::mm(%b, mat2=%down)\n", "return %y"));
  const Cluster cluster{.devices = 4,
                        .devices_per_host = 4,
                        .memory_bytes = memory_bytes,
                        .flops = 1e12,
                        .memory_bandwidth = 1e11,
                        .link_bandwidth = 1e10,
                        .platform = &kCuda};
  return choose_shardings(graph, {false, false, false}, {{{{1, 4}}}, cluster});
}

constexpr int64_t kAmple = int64_t{1} << 40;

TEST(Choose, ALargeBatchIsSplitAndItsWeightsAreReplicated) {
  expect_graph(chosen(65536, kAmple), R"(
    %x: f32[65536, 1024] = input
    %up: f32[1024, 1024] parameter constraint([_, _]) = input
    %down: f32[1024, 1024] parameter constraint([_, _]) = input
    %split: f32[65536, 1024] constraint([65536{4:1}, _], data={4:1}, open) = plait::constrain(%x)
    %a: f32[65536, 1024] = aten::mm(%split, mat2=%up)
    %b: f32[65536, 1024] = aten::relu(%a) pointwise
    %y: f32[65536, 1024] = aten::mm(%b, mat2=%down)
    return %y)");
}

TEST(Choose, ForASmallBatchTheWeightsAreSplitByColumnAndRow) {
  expect_graph(chosen(4, kAmple), R"(
    %x: f32[4, 1024] = input
    %up: f32[1024, 1024] parameter constraint([_, 1024{4:1}]) = input
    %down: f32[1024, 1024] parameter constraint([1024{4:1}, _]) = input
    %whole: f32[4, 1024] constraint([_, _], open) = plait::constrain(%x)
    %a: f32[4, 1024] = aten::mm(%whole, mat2=%up)
    %b: f32[4, 1024] = aten::relu(%a) pointwise
    %y: f32[4, 1024] = aten::mm(%b, mat2=%down)
    return %y)");
}

TEST(Choose, AnAnnotatedWeightKeepsItsSharding) {
  EXPECT_EQ(to_string(chosen(65536, kAmple, "constraint([1024{2:1}, _])").values[1].constraint->sharding),
            "[1024{2:1}, _]");
}

TEST(Choose, IfNothingFitsTheWeightsAreSplit) {
  EXPECT_TRUE(chosen(4, 1 << 20).values[1].constraint->sharding.is_tiled());
}

}  // namespace
}  // namespace plait::testing
