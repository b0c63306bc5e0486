#include "compiler/spmd/separate.h"

#include <algorithm>

#include "base/message.h"
#include "compiler/compile.h"
#include "graph_text.h"
#include "ir/ops.h"

namespace plait::testing {
namespace {

// Two processes of two devices.
const Axes kProcesses{{2, 2}};

Graph separated(std::string_view text) { return separate_processes(graph_of(text), kProcesses).graph; }

TEST(Separate, OnlyCastsOfAWeightStaySplit) {
  expect_graph(separated(R"(
    %x: bf16[3, 8] = input
    %w: f32[8, 8] parameter constraint([8{4:1}, _]) = input
    %h: bf16[8, 8] = plait::convert(%w)
    %n: bf16[8, 8] = aten::neg(%h) pointwise
    %y: bf16[3, 8] = aten::mm(%x, mat2=%n)
    return %y
  )"),
               R"(
    %x: bf16[3, 8] = input
    %w: f32[8, 8] parameter constraint([8{4:1}, _]) = input
    %h: bf16[8, 8] = plait::convert(%w)
    %g: bf16[8, 8] = plait::to_process(%h)
    %n: bf16[8, 8] = aten::neg(%g) pointwise per_process
    %y: bf16[3, 8] = aten::mm(%x, mat2=%n) per_process
    return %y
  )");
}

TEST(Separate, TheUpdateIsCommonAndTheGradientIsNot) {
  const Graph graph = separated(R"(
    %x: f32[8, 8] = input
    %state: f32[8, 8] = input
    %own: f32[8, 8] = aten::neg(%x) pointwise
    %sum: f32[8, 8] constraint([_, _] sum{2:2}, open) = plait::sum_processes(%own)
    %next: f32[8, 8] = aten::mul.Tensor(%state, other=%sum) pointwise
    %w: f32[8, 8] parameter constraint([8{4:1}, _]) = plait::constrain(%next)
    return %w
  )");
  std::string kinds;
  for (const Node& node : graph.nodes) kinds += node.scope.per_process ? 'p' : 'c';
  EXPECT_EQ(kinds, "pccc");
}

// Six weights, each used `chunks` times on `rows` rows, and each with a gradient.
std::string collectives_between_processes(int64_t rows, int chunks) {
  std::string inputs = concat("%x0: f32[", rows, ", 512] constraint([", rows, "{2:1}, _], data={2:1}) = input\n");
  std::string nodes;
  std::string results = "return %x0";
  for (int layer = 0, at = 0; layer < 6; ++layer) {
    inputs += concat("%w", layer, ": f32[512, 512] parameter constraint([512{4:1}, _]) = input\n");
    for (int chunk = 0; chunk < chunks; ++chunk, ++at)
      nodes += concat("%x", at + 1, ": f32[", rows, ", 512] = aten::mm(%x", at, ", mat2=%w", layer, ")\n");
    nodes += concat("%t", layer, ": f32[512, ", rows, "] = plait::permute(%x", at, ", dims=[1, 0])\n");
    nodes += concat("%g", layer, ": f32[512, 512] = aten::mm(%t", layer, ", mat2=%x", at, ")\n");
    nodes +=
        concat("%s", layer, ": f32[512, 512] constraint([2*256{2:1}, _] sum{2:2}, open) = plait::sum_processes(%g",
               layer, ")\n");
    nodes += concat("%r", layer, ": f32[512, 512] constraint([512{4:1}, _]) = plait::constrain(%s", layer, ")\n");
    results += concat(", %r", layer);
  }
  const Schedule made = compile(separated(inputs + nodes + results), Target(kCpu, 2, 2));
  std::string text;
  for (const auto& [kind, n] : made.order) {
    if (kind == Instruction::Kind::commit) text += "commit";
    const Collective* collective = kind == Instruction::Kind::start ? collective_of(made.graph.nodes[n]) : nullptr;
    if (collective != nullptr && collective->kind != Collective::Kind::none &&
        !independent(collective->axes, kProcesses))
      text += concat(to_string(collective->kind), " ");
  }
  return text;
}

TEST(Separate, ProcessesStartTheSameCollectivesWhateverTheirShapes) {
  std::string expected;
  for (int layer = 0; layer < 6; ++layer) expected += "all_gather reduce_scatter ";
  EXPECT_EQ(collectives_between_processes(2, 1), expected + "commit");
  EXPECT_EQ(collectives_between_processes(8192, 1), expected + "commit");
  EXPECT_EQ(collectives_between_processes(64, 50), expected + "commit");
}

}  // namespace
}  // namespace plait::testing
