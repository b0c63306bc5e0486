#include "ir/scope.h"

#include "compiler/compile.h"
#include "graph_text.h"

namespace plait::testing {
namespace {

// Such as "f0 b0 u0": each node's phase and microbatch.
std::string scopes_of(std::string_view recorded) {
  Graph graph = graph_of(recorded);
  complete_scopes(graph);
  std::string text;
  for (const Node& node : graph.nodes)
    text += to_string(node.scope.phase)[0] + std::to_string(node.scope.microbatch) + " ";
  return text;
}

TEST(Scope, AForwardPassAfterABackwardPassIsTheNextMicrobatch) {
  EXPECT_EQ(scopes_of(R"(
    %w: f32[4] parameter = input
    %x: f32[4] = input
    %loss: f32[] = aten::dot(%x, tensor=%w)
    %grad: f32[4] = aten::mul(%x, other=%loss) backward
    %logged: f32[] = aten::neg(%loss)
    %x2: f32[4] = aten::neg(%x)
    %loss2: f32[] = aten::dot(%x2, tensor=%w)
    %grad2: f32[4] = aten::mul(%x2, other=%loss2) backward
    %total: f32[] = aten::add(%logged, other=%loss2)
    return)"),
            "f0 b0 f0 f1 f1 b1 f1 ");
}

TEST(Scope, TheUpdateHoldsTheOptimizersStateAndTheGradientsNorm) {
  EXPECT_EQ(scopes_of(R"(
    %w: f32[4] parameter = input
    %state: f32[4] = input
    %loss: f32[] = aten::sum(%w)
    %grad: f32[4] = plait::expand(%loss) backward
    %norm: f32[] = aten::norm(%grad)
    %decayed: f32[4] = aten::mul_(%state!, other=$0)
    %moment: f32[4] = aten::add_(%decayed!, other=%grad)
    %new: f32[4] = aten::sub_(%w!, other=%moment) update
    %kept: f32[4] constraint([_]) = plait::constrain(%new)
    %evaluated: f32[] = aten::sum(%new)
    return)"),
            "f0 b0 u0 u0 u0 u0 u0 f1 ");
}

TEST(Scope, AnUpdateThatIsFlushedAloneIsStillTheUpdate) {
  EXPECT_EQ(scopes_of(R"(
    %w: f32[4] parameter = input
    %grad: f32[4] = input
    %step: f32[4] = aten::mul(%grad, other=$0)
    %new: f32[4] = aten::sub_(%w!, other=%step) update
    return)"),
            "u0 u0 ");
}

TEST(Scope, APenaltyOnAGradientIsForward) {
  EXPECT_EQ(scopes_of(R"(
    %w: f32[4] parameter = input
    %grad: f32[4] = aten::cos(%w) backward
    %penalty: f32[] = aten::norm(%grad)
    %second: f32[4] = aten::mul(%w, other=%penalty) backward
    %new: f32[4] = aten::sub_(%w!, other=%second) update
    return)"),
            "b0 f1 b1 u1 ");
}

TEST(Scope, EveryPassHandsItOn) {
  const Graph recorded = graph_of(R"(
    %w: f32[8, 8] parameter constraint([8{2:1}, _] at 0{2:2}) = input
    %p: f32[8, 8] = aten::_softmax(%w, dim=0, half_to_float=False) backward microbatch=3 module="a" line="a.py:1"
    %moved: f32[8, 8] constraint([_, _] at 1{2:2}) = plait::constrain(%p) update microbatch=4 line="a.py:2"
    return %moved)");
  const Graph program = distribute(recorded);
  EXPECT_GT(program.nodes.size(), 5);
  for (const Node& node : program.nodes) {
    EXPECT_EQ(node.scope, recorded.nodes.at(node.origin).scope) << to_string(program, node);
    EXPECT_EQ(node.location, recorded.nodes.at(node.origin).location);
  }
}

}  // namespace
}  // namespace plait::testing
