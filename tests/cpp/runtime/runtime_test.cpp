#include "runtime/runtime.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>

#include "program.h"

namespace plait::testing {
namespace {

BufferPtr launch(Runtime& runtime, const std::shared_ptr<Executable>& executable, std::vector<Input> inputs) {
  std::unique_ptr<Execution> execution = runtime.prepare(executable, std::move(inputs), {});
  BufferPtr output = execution->outputs()[0];
  execution->undo = std::make_unique<Execution::Undo>();
  runtime.launch(std::move(execution));
  return output;
}

Runtime cpus(int64_t count) { return {BackendChoice("cpu").make(count), count}; }

std::shared_ptr<Executable> executable_of(Program& p, ValueId output) {
  static const std::unique_ptr<Backend> backend = BackendChoice("cpu").make(1);
  return std::make_shared<Executable>(p.compiled({output}), Topology{p.mesh.size()}, *backend);
}

at::Tensor counting(int64_t rows, int64_t columns) {
  return at::arange(rows * columns, at::kFloat).view({rows, columns});
}

// x.add_(x @ w), with the contraction split.
std::shared_ptr<Executable> step(Program& p) {
  const ValueId x = p.data({5, 6}, {{"x"}, {"y"}});
  const ValueId product = p.mm(x, p.weight({6, 6}, {{"y"}, {"x"}}));
  const Call add{"aten::add_.Tensor", {{"self", Operand{0}, 0}, {"other", Operand{1}}}, true};
  return executable_of(p, p.add_node(add, {x, product}, {5, 6}));
}

TEST(Runtime, QueuedStepsFeedEachOther) {
  Program p({{"x", 2}, {"y", 3}});
  const auto executable = step(p);
  Runtime runtime = cpus(6);
  const at::Tensor weight = counting(6, 6).sub(17).div(4096);
  at::Tensor expected = counting(5, 6);
  BufferPtr x;
  for (int i = 0; i < 200; ++i) {
    x = launch(runtime, executable,
               {{x, x ? at::Tensor() : counting(5, 6), /*donated=*/x != nullptr}, {nullptr, weight}});
    expected = expected.add(expected.mm(weight));
  }
  runtime.wait_for(x->execution);
  EXPECT_TRUE(x->assemble().allclose(expected, 1e-4, 1e-3));
  EXPECT_EQ(runtime.metrics().executions, 200);
  EXPECT_EQ(runtime.metrics().counts.collectives.at("reduce_scatter"), 200);
}

TEST(Runtime, AnInputIsOverwrittenOnlyIfItIsDonated) {
  Program p({{"x", 1}, {"y", 1}});
  const auto executable = step(p);
  Runtime runtime = cpus(1);
  const Input weight{nullptr, at::ones({6, 6})};
  const BufferPtr first = launch(runtime, executable, {{nullptr, counting(5, 6)}, weight});
  runtime.wait_for_all();
  const at::Tensor before = first->assemble().clone();
  const void* address = first->shards[0].data_ptr();
  launch(runtime, executable, {{first, {}, false}, weight});
  runtime.wait_for_all();
  EXPECT_TRUE(first->assemble().equal(before));
  const BufferPtr second = launch(runtime, executable, {{first, {}, true}, weight});
  runtime.wait_for_all();
  EXPECT_EQ(second->shards[0].data_ptr(), address);
}

TEST(Runtime, AFailureOnOneDeviceWakesTheOthersAndDropsWhatIsQueued) {
  Program p({{"x", 4}});
  const ValueId table = p.weight({8, 2}, {{}, {}});
  const ValueId ids = p.data({4}, {{"x"}}, DType::int64);
  const ValueId rows =
      p.add_node({"aten::embedding", {{"weight", Operand{0}}, {"indices", Operand{1}}}}, {table, ids}, {4, 2});
  const auto executable = executable_of(p, p.constrain(rows, {{}, {}}));
  Runtime runtime = cpus(4);
  for (int round = 0; round < 50; ++round) {
    for (const int64_t first_id : {0, 5, 0, 0}) {
      launch(runtime, executable, {{nullptr, counting(8, 2)}, {nullptr, at::arange(first_id, first_id + 4)}});
    }
    runtime.wait_for_all();
    const auto failed = runtime.take_failed();
    ASSERT_EQ(failed.size(), 3);
    EXPECT_THROW(std::rethrow_exception(failed[0]->failure.value_or(Failure{}).error), c10::IndexError);
    for (const auto& execution : failed) EXPECT_NE(execution->undo, nullptr);
  }
  EXPECT_EQ(runtime.metrics().executions, 50);
}

}  // namespace
}  // namespace plait::testing
