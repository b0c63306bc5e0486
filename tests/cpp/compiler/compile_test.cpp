#include <gtest/gtest.h>

#include <algorithm>

#include "compiler/spmd/reshard.h"
#include "program.h"

namespace plait::testing {
namespace {

const Sharding& output_sharding(const Graph& program) { return program.values[program.outputs[0]].sharding; }

TEST(Compile, AWeightThatIsSplitOnADataAxisIsGathered) {
  Program p({{"fsdp", 4}});
  const ValueId x = p.data({4, 64}, {{"fsdp"}, {}});
  EXPECT_EQ(to_string(p.compiled({p.mm(x, p.weight({64, 64}, {{}, {"fsdp"}}))})),
            "%0: f32[4, 64] [4{4:1}, _] = input\n"
            "%1: f32[64, 64] [_, 64{4:1}] = input\n"
            "%2: f32[64, 64] = plait::reshard(%1, kind=all_gather)\n"
            "%3: f32[4, 64] [4{4:1}, _] = aten::mm(%0, %2)\n"
            "return %3\n");
}

TEST(Compile, OnAnyOtherAxisTheWeightStays) {
  Program p({{"tp", 4}});
  const ValueId x = p.data({512, 8}, {{}, {"tp"}});
  const Graph program = p.compiled({p.mm(x, p.weight({8, 8}, {{}, {"tp"}}))});
  EXPECT_EQ(program.nodes[0].operands, std::vector{program.inputs[0]});
  EXPECT_EQ(collectives(program), (Kinds{{"all_gather", 1}}));
}

TEST(Compile, PartialSumsAreAddedUpBeforeTheyAreReduced) {
  Program p({{"tp", 2}});
  const auto partial = [&] {
    const ValueId x = p.data({4, 8}, {{}, {"tp"}});
    return p.reshape(p.mm(x, p.weight({8, 6}, {{"tp"}, {}})), {2, 2, 6});
  };
  const ValueId two = p.add(partial(), partial());
  EXPECT_EQ(collectives(p.compiled({p.map("aten::exp", p.add(two, partial()))})), (Kinds{{"all_reduce", 1}}));
}

TEST(Compile, AGradientIsScatteredSoonAfterItIsMade) {
  Program p({{"replicate", 2}, {"shard", 2}});
  const ValueId x = p.data({8, 6}, {{"replicate", "shard"}, {}});
  const ValueId gradient = p.transpose(p.mm(p.transpose(x), x));
  ValueId later = x;
  for (int i = 0; i < 100; ++i) later = p.map("aten::sin", later);
  const Graph program = p.compiled({p.constrain(gradient, {{"shard"}, {}}), later});
  EXPECT_EQ(collectives(program), (Kinds{{"reduce_scatter", 1}, {"all_reduce", 1}}));
  const auto scatter = std::ranges::find_if(program.nodes, [](const Node& node) { return node.is(ops::kReshard); });
  EXPECT_GT(scatter - program.nodes.begin(), 2);
  EXPECT_LT(scatter - program.nodes.begin(), 30);
}

TEST(Compile, AGatheredWeightIsNotKeptForAUseMuchLater) {
  for (const int distance : {1, 100}) {
    Program p({{"fsdp", 2}});
    const ValueId w = p.weight({8, 8}, {{"fsdp"}, {}});
    ValueId x = p.mm(p.data({4, 8}, {{"fsdp"}, {}}), w);
    for (int i = 0; i < distance; ++i) x = p.map("aten::flip", x);
    EXPECT_EQ(collectives(p.compiled({p.mm(x, w)})), (Kinds{{"all_gather", distance == 1 ? 1 : 2}}));
  }
}

TEST(Compile, MergingSplitDimensionsAndPartingThemMovesNothing) {
  for (const int64_t batch : {1, 4, 5}) {
    Program p({{"b", 3}, {"s", 2}});
    const ValueId rows = p.reshape(p.data({batch, 16, 8}, {{"b"}, {"s"}, {}}), {batch * 16, 8});
    const Graph program = p.compiled({p.reshape(p.mm(rows, p.weight({8, 2}, {{}, {}})), {batch, 16, 2})});
    EXPECT_EQ(collectives(program), Kinds{});
    EXPECT_EQ(output_sharding(program), p.mesh.sharding({{"b"}, {"s"}, {}}, {batch, 16, 2}, "test"));
  }
}

TEST(Compile, AConstantWhoseUsersDisagreeIsMadeWhole) {
  Program p({{"x", 2}});
  const ValueId ones = p.add_node({ops::kFull, {{"value", Lifted{0}}}}, {}, {4, 4});
  const ValueId by_rows = p.add(p.data({4, 4}, {{"x"}, {}}), ones);
  EXPECT_EQ(collectives(p.compiled({by_rows, p.add(p.data({4, 4}, {{}, {"x"}}), ones)})), Kinds{});
}

TEST(Compile, ASoftmaxIsDecomposedOnlyWhereItsRowsAreSplit) {
  for (const int64_t dim : {0, 1}) {
    Program p({{"x", 2}});
    const Call softmax{"aten::_softmax", {{"self", Operand{0}}, {"dim", dim}, {"half_to_float", false}}};
    const Graph program = p.compiled({p.add_node(softmax, {p.data({4, 6}, {{}, {"x"}})}, {4, 6})});
    EXPECT_EQ(collectives(program), (dim == 0 ? Kinds{} : Kinds{{"all_reduce", 2}}));
    EXPECT_EQ(program.nodes[0].is("aten::_softmax"), dim == 0);
  }
}

TEST(Compile, AnOpWithoutARuleRunsGathered) {
  Program p({{"x", 2}});
  const Graph program = p.compiled({p.add_node(ops::unary("aten::trace"), {p.data({4, 4}, {{"x"}, {}})}, {})});
  EXPECT_EQ(collectives(program), (Kinds{{"all_gather", 1}}));
  EXPECT_TRUE(program.nodes.back().gathered);
}

TEST(Compile, TheProgramIsTheSameForAnyNumberOfDevices) {
  Program p({{"fsdp", 4096}, {"tp", 8}});
  const ValueId x = p.data({1 << 20, 8192}, {{"fsdp"}, {}});
  const ValueId hidden = p.mm(x, p.weight({8192, 32768}, {{"fsdp"}, {"tp"}}));
  const Graph program = p.compiled({p.mm(hidden, p.weight({32768, 8192}, {{"tp"}, {"fsdp"}}))});
  EXPECT_EQ(collectives(program), (Kinds{{"all_gather", 2}, {"all_reduce", 1}, {"rest_of_all_reduce", 1}}));
}

TEST(Compile, ChainsThatWereRecordedSideBySideAreFusedApart) {
  Program p({{"x", 2}});
  std::vector values{p.weight({4}, {{"x"}}), p.weight({2, 6}, {{}, {"x"}})};
  for (const char* op : {"aten::exp", "aten::sqrt"}) {
    for (ValueId& value : values) value = p.map(op, value);
  }
  const Graph program = p.compiled(values);
  ASSERT_EQ(program.nodes.size(), 2);
  EXPECT_EQ(to_string(program, program.nodes[0]),
            "%4: f32[4] [4{2:1}] = plait::fused(inputs=[%0], formula=load0 exp(0) sqrt(1) -> 2)");
}

TEST(Reshard, NamesTheKindOfAMove) {
  const Mesh mesh = Mesh::of_sizes({{"x", 2}, {"y", 2}}, 4);
  const auto kind = [&](const PartitionSpec& from, const PartitionSpec& to) {
    const Shape shape{8, 5};
    return plan_reshard(shape, mesh.sharding(from, shape, ""), mesh.sharding(to, shape, "")).at(0).kind;
  };
  EXPECT_EQ(kind({{"x"}, {}}, {{"x", "y"}, {}}), Collective::none);
  EXPECT_EQ(kind({{"x", "y"}, {}}, {{"x"}, {}}), Collective::all_gather);
  EXPECT_EQ(kind({{"x"}, {}}, {{"y"}, {}}), Collective::collective_permute);
  EXPECT_EQ(kind({{"x"}, {}}, {{}, {"x"}}), Collective::all_to_all);
  EXPECT_EQ(kind({{}, {"x", "y"}}, {{}, {"x"}}), Collective::all_to_all);
}

}  // namespace
}  // namespace plait::testing
