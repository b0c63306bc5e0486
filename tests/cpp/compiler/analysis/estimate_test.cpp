#include "compiler/analysis/estimate.h"

#include <gtest/gtest.h>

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
        graph.nodes.back().scope = {.microbatch = m, .phase = visit < stages ? Phase::forward : Phase::backward};
      }
      outputs.push_back(x);
    }
  }

  void pin(ValueId id, int64_t stage) {
    Constraint constraint = *graph.values[id].constraint;
    constraint.sharding.stage = {mesh.axes({"pp"}, "test"), stage};
    graph.values[id].constraint = std::make_shared<Constraint>(constraint);
  }

  std::vector<ValueId> outputs;
};

TEST(Estimate, APipelineHasTheBubbleOfOneMicrobatchForEachFurtherStage) {
  Pipeline p(4, 6);
  const Schedule program = p.compiled(p.outputs);
  constexpr double kFree = 1e30;
  const Cluster cluster{4, 4, 0, /*flops=*/2 * 64 * 64 * 64, 1, kFree, kFree, kFree};
  const Estimate estimated =
      estimate(program.graph, program.order, std::vector<bool>(program.graph.inputs.size()), cluster);
  EXPECT_NEAR(estimated.seconds, 2 * (6 + 4 - 1), 1e-9);
  EXPECT_EQ(estimated.stages[3].flops, 2 * 6 * cluster.flops);
}

}  // namespace
}  // namespace plait::testing
