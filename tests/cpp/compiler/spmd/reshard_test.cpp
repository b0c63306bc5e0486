#include "compiler/spmd/reshard.h"

#include "base/message.h"
#include "graph_text.h"

namespace plait::testing {
namespace {

// A line a step: its collective, and the sharding that it gives.
std::string steps(const std::string& type, const std::string& from, const std::string& to) {
  Graph graph = graph_of(concat("%0: ", type, from, " = input\n%1: ", type, to, " = input\nreturn"));
  std::string lines;
  for (const ReshardStep& step :
       plan_reshard(graph.type(0).shape, graph.values[0].sharding, graph.values[1].sharding)) {
    const std::string node = to_string(graph, {reshard_call(step.collective), {0}, {}});
    const size_t start = node.find("by=") + 3;
    lines +=
        concat(lines.empty() ? "" : "\n", node.substr(start, node.size() - 1 - start), " ", to_string(step.to));
  }
  return lines;
}

TEST(Reshard, NamesTheKindOfAMoveWithItsGroupAndDimensions) {
  EXPECT_EQ(steps("f32[8, 6]", "[8{2:2}, _]", "[8{4:1}, _]"), "none({}) [8{4:1}, _]");
  EXPECT_EQ(steps("f32[8, 6]", "[8{4:1}, _]", "[8{2:2}, _]"), "all_gather({2:1}, concat_dim=0) [8{2:2}, _]");
  EXPECT_EQ(steps("f32[8, 6]", "[8{2:2}, _]", "[8{2:1}, _]"), "collective_permute({2:2}) [8{2:1}, _]");
  EXPECT_EQ(steps("f32[8, 6]", "[8{2:2}, _]", "[_, 6{2:2}]"),
            "all_to_all({2:2}, split_dim=1, concat_dim=0) [_, 6{2:2}]");
}

TEST(Reshard, AnIrregularMoveHasNoDimensions) {
  EXPECT_EQ(steps("f32[5]", "[5{2:1}]", "[_]"), "all_gather({2:1}) [_]");
  EXPECT_EQ(steps("f32[5]", "[5{4:1}]", "[5{2:2}]"), "all_to_all({4:1}) [5{2:2}]");
  EXPECT_EQ(steps("f32[4, 4]", "[4{2:2}, 4{2:1}]", "[_, _]"), "all_gather({2:2,2:1}) [_, _]");
}

TEST(Reshard, AReductionScattersBeforeItReducesTheRest) {
  EXPECT_EQ(steps("f32[8]", "[_] max{4:1}", "[8{2:1}]"),
            "reduce_scatter({2:1}, split_dim=0, reduction=max) [8{2:1}] max{2:2}\n"
            "all_reduce({2:2}, reduction=max) [8{2:1}]");
}

TEST(Reshard, OnlyALargeAllReduceAmongManyHasTwoHalves) {
  EXPECT_EQ(steps("f32[64]", "[_] sum{4:1}", "[_]"), "all_reduce({4:1}) [_]");
  EXPECT_EQ(steps("f32[65536]", "[_] sum{2:1}", "[_]"), "all_reduce({2:1}) [_]");
  EXPECT_EQ(steps("f32[65536]", "[_] sum{4:1}", "[_]"),
            "all_reduce({4:1}, split_dim=0, half=scatter) [65536{4:1}]\n"
            "all_reduce({4:1}, concat_dim=0, half=gather) [_]");
}

}  // namespace
}  // namespace plait::testing
