#include "compiler/lower/pipeline.h"

#include <algorithm>

#include "base/message.h"
#include "graph_text.h"

namespace plait::testing {
namespace {

struct Loop {
  int stages = 3;
  int microbatches = 5;
  bool has_backward = true;
  // Each backward visit starts from the data again, as under activation checkpointing.
  bool recomputes = false;
};

// Each microbatch goes through one matmul a stage, and back through another. Their modules name them.
std::string program_of(const Loop& loop) {
  const auto on = [&](int stage) { return concat(": f32[4, 4] [_, _] at ", stage, "{", loop.stages, ":1}"); };
  std::string text = "%data: f32[4, 4] [_, _] = input\n";
  for (int s = 0; s < loop.stages; ++s) text += concat("%w", s, on(s), " parameter = input\n");
  int count = 0;
  for (int m = 0; m < loop.microbatches; ++m) {
    std::string x = "%data";
    const auto add = [&](int stage, const std::string& call) {
      x = concat("%x", count++);
      text += concat(x, on(stage), " = ", call, "\n");
    };
    for (int visit = 0; visit < (loop.has_backward ? 2 : 1) * loop.stages; ++visit) {
      const int s = std::min(visit, 2 * loop.stages - 1 - visit);
      const bool is_backward = visit >= loop.stages;
      const std::string scope = concat(is_backward ? " backward" : "", " microbatch=", loop.has_backward ? m : 0);
      if (visit > 0 && visit != loop.stages)
        add(s, concat("plait::reshard(", x, ", by=collective_permute({", loop.stages, ":1}))", scope));
      const bool recomputes = is_backward && loop.recomputes;
      const std::string operands = concat(x, ", mat2=", recomputes ? "%x" : "%w", recomputes ? count : s);
      if (recomputes) add(s, concat("aten::mm(%data, mat2=%w", s, ")", scope));
      add(s, concat("aten::mm(", operands, ")", scope, " module=\"", is_backward ? "B" : "F", m, "\""));
    }
  }
  return text + "return";
}

// The named nodes in order, each with its stage; or those of one stage.
std::string order_of(const Loop& loop, std::optional<int> stage = std::nullopt) {
  const Graph program = interleave_microbatches(graph_of(program_of(loop)));
  verify(program);
  std::vector<std::string> names;
  for (const Node& node : program.nodes) {
    const int64_t at = stage_of(program, node).index;
    if (node.scope.module != ModuleName::unknown && stage.value_or(at) == at)
      names.push_back(to_string(node.scope.module) + (stage ? "" : concat("@", at)));
  }
  return join(names, " ");
}

TEST(Pipeline, MicrobatchesRunOneForwardOneBackward) {
  EXPECT_EQ(order_of({}, 0), "F0 F1 F2 B0 F3 B1 F4 B2 B3 B4");
  EXPECT_EQ(order_of({}, 1), "F0 F1 B0 F2 B1 F3 B2 F4 B3 B4");
  EXPECT_EQ(order_of({}, 2), "F0 B0 F1 B1 F2 B2 F3 B3 F4 B4");
}

TEST(Pipeline, ARecomputedForwardPassBeginsNoMicrobatch) {
  EXPECT_EQ(order_of({.recomputes = true}), order_of({}));
}

TEST(Pipeline, ForwardPassesOverlapWithoutABackwardPass) {
  EXPECT_EQ(order_of({.stages = 4, .microbatches = 2, .has_backward = false}),
            "F0@0 F0@1 F0@2 F1@0 F0@3 F1@1 F1@2 F1@3");
}

TEST(Pipeline, AMicrobatchMayBeginWithDataThatIsOnAStageAlready) {
  const std::string inputs = R"(
    %x: f32[4] [_] at 0{2:1} = input
  )";
  const std::string forward = R"(
    %f0: f32[4] [_] at 0{2:1} = aten::sin(%x)
    %up: f32[4] [_] at 1{2:1} = plait::reshard(%f0, by=collective_permute({2:1}))
    %turn: f32[4] [_] at 1{2:1} = aten::cos(%up) backward
  )";
  const std::string backward = R"(
    %down: f32[4] [_] at 0{2:1} = plait::reshard(%turn, by=collective_permute({2:1})) backward
    %b0: f32[4] [_] at 0{2:1} = aten::cos(%down) backward
  )";
  const std::string next = "%f1: f32[4] [_] at 0{2:1} = aten::sin(%x) microbatch=1\n";
  expect_graph(interleave_microbatches(graph_of(inputs + forward + backward + next + "return")),
               inputs + forward + next + backward + "return");
}

}  // namespace
}  // namespace plait::testing
