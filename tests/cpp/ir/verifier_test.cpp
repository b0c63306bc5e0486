#include "graph_text.h"
#include "ir/graph.h"

namespace plait::testing {
namespace {

void expect_broken(const std::string& text) {
  const Graph graph = parse_graph(text);
  EXPECT_THROW(verify(graph), std::logic_error) << text;
}

const std::string kRows = "%x: f32[4, 4] [4{2:1}, _] = input\n";

TEST(Verifier, FindsAValueThatIsReadBeforeItIsMade) {
  Graph graph = graph_of("%x: f32[] = input\n%y: f32[] = aten::exp(%x)\n%z: f32[] = aten::sin(%y)\nreturn %z");
  std::swap(graph.nodes[0], graph.nodes[1]);
  EXPECT_THROW(verify(graph), std::logic_error);
}

TEST(Verifier, FindsAnAxisThatIsUsedTwice) { expect_broken("%x: f32[4, 4] [4{2:1}, 4{2:1}] = input\nreturn %x"); }

TEST(Verifier, FindsAPartialOutput) { expect_broken("%x: f32[4] [_] sum{2:1} = input\nreturn %x"); }

TEST(Verifier, FindsWhatThePartitionerLeftUndone) {
  expect_broken(kRows + "%y: f32[4, 4] = aten::exp(%x)\nreturn %y");
  expect_broken(kRows + "%y: f32[4, 4] [4{2:1}, _] = plait::constrain(%x)\nreturn %y");
}

TEST(Verifier, FindsACollectiveThatDisagreesWithItsShardings) {
  const auto gather_by = [](const std::string& by) {
    return kRows + "%y: f32[4, 4] [_, _] = plait::reshard(%x, by=" + by + ")\nreturn %y";
  };
  EXPECT_NO_THROW(graph_of(gather_by("all_gather({2:1}, concat_dim=0)")));
  for (const char* by : {"all_gather({2:2}, concat_dim=0)", "all_gather({2:1}, concat_dim=1)",
                         "all_reduce({2:1}, concat_dim=0)", "None"})
    expect_broken(gather_by(by));
  expect_broken(R"(
    %x: f32[4] [_] per_device = input
    %y: f32[4] [_] per_device = plait::exchange(%x, by=all_gather({2:1}, concat_dim=0, groups=[[0, 1]]))
    return %y)");
}

}  // namespace
}  // namespace plait::testing
