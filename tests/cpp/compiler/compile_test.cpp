#include <gtest/gtest.h>

#include "program.h"

namespace plait::testing {
namespace {

TEST(Compile, AGradientIsScatteredBeforeItsReplicasAreAddedUp) {
  Program p({{"replicate", 2}, {"shard", 2}});
  const ValueId x = p.data({8, 6}, {{"replicate", "shard"}, {}});
  const ValueId gradient = p.transpose(p.mm(p.transpose(x), x));
  EXPECT_EQ(collectives(p.compiled({p.constrain(gradient, {{"shard"}, {}})}).graph),
            (Kinds{{"reduce_scatter", 1}, {"all_reduce", 1}}));
}

TEST(Compile, TheProgramIsTheSameForAnyNumberOfDevices) {
  Program p({{"fsdp", 4096}, {"tp", 8}});
  const ValueId x = p.data({1 << 20, 8192}, {{"fsdp"}, {}});
  const ValueId hidden = p.mm(x, p.weight({8192, 32768}, {{"fsdp"}, {"tp"}}));
  const Graph program = p.compiled({p.mm(hidden, p.weight({32768, 8192}, {{"tp"}, {"fsdp"}}))}).graph;
  EXPECT_EQ(collectives(program), (Kinds{{"all_gather", 2}, {"all_reduce", 1}}));
}

}  // namespace
}  // namespace plait::testing
