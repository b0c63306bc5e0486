#include "compiler/lower/schedule.h"

#include "graph_text.h"

namespace plait::testing {
namespace {

std::string order_of(const char* text, const Target& target) {
  Graph program = graph_of(text);
  delay_reductions(program, target);
  return to_string(schedule(std::move(program), target).order);
}

// Each matmul takes far longer than the gather.
constexpr const char* kGatherAfterMatmuls = R"(
    %0: f32[4096, 4096] [_, _] = input
    %1: f32[4096, 8] [4096{2:1}, _] = input
    %2: f32[4096, 4096] [_, _] = aten::mm(%0, mat2=%0)
    %3: f32[4096, 4096] [_, _] = aten::mm(%2, mat2=%2)
    %4: f32[4096, 8] [_, _] = plait::reshard(%1, by=all_gather({2:1}, concat_dim=0))
    %5: f32[4096, 8] [_, _] = aten::mm(%3, mat2=%4)
    return %5)";

TEST(Schedule, AGatherStartsNoEarlierThanHidesIt) {
  EXPECT_EQ(order_of(kGatherAfterMatmuls, Target(kCpu, 2)),
            "commit; compute 0; free %0; start 2; compute 1; free %2; done 2; free %1; compute 3; free %3; free "
            "%4; late_commit");
}

TEST(Schedule, WhatIsStartedForAnotherProcessIsSent) {
  EXPECT_EQ(order_of(kGatherAfterMatmuls, Target(kCpu, 1, 2)),
            "compute 0; free %0; start 2; send; compute 1; free %2; done 2; free %1; compute 3; free %3; free %4; "
            "commit");
}

TEST(Schedule, AReductionOverlapsTheNextKernel) {
  const char* text = R"(
    %0: f32[4096, 4096] [_, _] = input
    %1: f32[64, 8] [_, _] sum{2:1} = input
    %2: f32[64, 8] [64{2:1}, _] = plait::reshard(%1, by=reduce_scatter({2:1}, split_dim=0))
    %3: f32[4096, 4096] [_, _] = aten::mm(%0, mat2=%0)
    %4: f32[4096, 4096] [_, _] = aten::mm(%3, mat2=%3)
    return %2, %4)";
  EXPECT_EQ(order_of(text, Target(kCuda, 2)),
            "start 1; compute 0; free %0; done 1; free %1; compute 2; free %3; commit");
}

constexpr const char* kCheckThenUpdate = R"(
    %0: i64[4] [_] = input
    %1: f32[4] [_] parameter = input
    %2: i64[4] [_] = plait::check(%0, least=0, greatest=3) may_fail
    %3: f32[4] [_] = aten::gather(%1, dim=0, index=%2)
    %4: f32[4] [_] = aten::add_.Tensor(%1!, other=%3) pointwise updates_parameter
    return %4)";

TEST(Schedule, ACpuCommitsAfterTheLastCheck) {
  EXPECT_EQ(order_of(kCheckThenUpdate, Target(kCpu)),
            "check 0; free %0; commit; compute 1; free %2; late_commit; compute 2; free %1; free %3");
}

TEST(Schedule, AGpuCommitsWhenItHasQueuedAllButTheUpdate) {
  EXPECT_EQ(order_of(kCheckThenUpdate, Target(kCuda)),
            "check 0; free %0; compute 1; free %2; commit; compute 2; free %1; free %3");
}

}  // namespace
}  // namespace plait::testing
