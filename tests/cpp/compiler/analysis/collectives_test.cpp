#include "compiler/analysis/collectives.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

TEST(Collectives, TheHalvesOfAnAllReduceAreListedAsOneAndUncountedCopiesNotAtAll) {
  const std::vector<ListedCollective> listed = list_collectives(graph_of(R"(
    %0: f32[64] [_] sum{4:1} = input
    %1: f32[64] [64{4:1}] = plait::reshard(%0, by=all_reduce({4:1}, split_dim=0, half=scatter))
    %2: f32[64] [_] = plait::reshard(%1, by=none({4:1}, concat_dim=0))
    %3: f32[64] [_] = plait::reshard(%1, by=all_reduce({4:1}, concat_dim=0, half=gather))
    return %2, %3)"));
  ASSERT_EQ(listed.size(), 1);
  EXPECT_EQ(listed[0].node, 0);
  EXPECT_EQ(listed[0].result, 3);
  EXPECT_EQ(listed[0].traffic.kind, Collective::Kind::all_reduce);
  EXPECT_EQ(listed[0].traffic.bytes_received, 2 * 3 * 16 * 4);
}

}  // namespace
}  // namespace plait::testing
