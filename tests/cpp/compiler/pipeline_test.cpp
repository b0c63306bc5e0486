#include <gtest/gtest.h>

#include "compiler/analysis/estimate.h"
#include "program.h"

namespace plait::testing {
namespace {

// Each microbatch goes through one product a stage, and back through another.
struct Pipeline : Program {
  Pipeline(int64_t stages, int microbatches) : Program({{"pp", stages}}) {
    std::vector<ValueId> weights;
    for (int64_t s = 0; s < stages; ++s) pin(weights.emplace_back(weight({64, 64}, {{}, {}})), s);
    for (int m = 0; m < microbatches; ++m) {
      ValueId x = data({64, 64}, {{}, {}});
      for (int64_t visit = 0; visit < 2 * stages; ++visit) {
        const int64_t s = std::min(visit, 2 * stages - 1 - visit);
        if (visit > 0) pin(x = constrain(x, {{}, {}}), s);
        x = mm(x, weights[s]);
        names[static_cast<int>(graph.nodes.size()) - 1] = (visit < stages ? "F" : "B") + std::to_string(m) + " ";
      }
      outputs.push_back(x);
    }
  }

  void pin(ValueId id, int64_t stage) {
    Constraint constraint = *graph.values[id].constraint;
    constraint.sharding.stage = {mesh.axes({"pp"}, "test"), stage};
    graph.values[id].constraint = std::make_shared<Constraint>(constraint);
  }

  std::map<int, std::string> names;
  std::vector<ValueId> outputs;
};

TEST(Pipeline, MicrobatchesRunOneForwardOneBackward) {
  Pipeline p(3, 5);
  const Graph program = p.compiled(p.outputs);
  std::vector<std::string> orders(3);
  for (const Node& node : program.nodes) {
    if (node.is("aten::mm")) orders[stage_of(program, node).index] += p.names.at(node.origin);
  }
  EXPECT_EQ(orders[0], "F0 F1 F2 B0 F3 B1 F4 B2 B3 B4 ");
  EXPECT_EQ(orders[1], "F0 F1 B0 F2 B1 F3 B2 F4 B3 B4 ");
  EXPECT_EQ(orders[2], "F0 B0 F1 B1 F2 B2 F3 B3 F4 B4 ");
  EXPECT_EQ(collectives(program), (Kinds{{"collective_permute", 5 * 4}}));
}

TEST(Pipeline, TheEstimateHasTheBubbleOfOneMicrobatchForEachFurtherStage) {
  Pipeline p(4, 6);
  const Graph program = p.compiled(p.outputs);
  constexpr double kFree = 1e30;
  const Cluster cluster{4, 4, 0, /*flops=*/2 * 64 * 64 * 64, 1, kFree, kFree, kFree};
  const Estimate estimated = estimate(program, std::vector<bool>(program.inputs.size()), cluster);
  EXPECT_NEAR(estimated.seconds, 2 * (6 + 4 - 1), 1e-9);
  EXPECT_EQ(estimated.stages[3].flops, 2 * 6 * cluster.flops);
}

}  // namespace
}  // namespace plait::testing
