#include "compiler/lower/pipeline.h"

#include <algorithm>
#include <limits>

#include "ir/ops.h"

namespace plait {
namespace {

constexpr int64_t kWhenNeeded = std::numeric_limits<int64_t>::max();

// Follows the recorded order from stage to stage.
class Walk {
 public:
  // `starts` if the node makes an activation from weights and data alone, as an embedding does.
  int64_t slot_at(const Stage& stage, const Scope& scope, bool starts) {
    // Forward passes that have no backward pass between them are one microbatch in their scopes.
    const bool is_next = scope.microbatch != microbatch_ || (starts && !returning_);
    if (at_ < 0) {
      first_ = stage.index;
      microbatch_ = scope.microbatch;
    } else if (scope.phase == Phase::forward && is_next && visits_ > 0 && stage.index == first_) {
      ++passes_;
      microbatch_ = scope.microbatch;
      visits_ = 0;
      returning_ = false;
    } else if (stage.index != at_) {
      ++visits_;
      returning_ |= scope.phase == Phase::backward;
    }
    at_ = stage.index;
    return slot();
  }

  int64_t slot() const { return 2 * passes_ + visits_ + (returning_ ? 1 : 0); }

 private:
  // Of the present pass through the stages: its microbatch, and the number of passes before it.
  int microbatch_ = 0;
  int64_t passes_ = 0;
  int64_t visits_ = 0;
  bool returning_ = false;
  int64_t first_ = -1;
  int64_t at_ = -1;
};

}  // namespace

Graph interleave_microbatches(Graph program) {
  const std::vector<bool> weight = weight_flags(program);
  const std::vector<std::vector<int>> users = users_of(program);
  const std::vector<bool> from_parameter = depends_on_parameters(program);
  // By value: the slot that makes it, if it is an activation.
  Shape made(program.values.size(), -1);
  for (const ValueId input : program.inputs) {
    if (!weight[input] && !program.values[input].sharding.stage.is_everywhere()) made[input] = 0;
  }
  Walk walk;
  Shape slots;
  for (const Node& node : program.nodes) {
    int64_t ready = -1;
    bool uses_weights = false;
    for (const ValueId operand : node.operands) {
      ready = std::max(ready, made[operand]);
      uses_weights |= from_parameter[operand];
    }
    const Stage& stage = stage_of(program, node);
    const bool of_weights = !node.results.empty() && weight[node.results[0]];
    const bool starts = ready < 0 && uses_weights && !of_weights && !stage.is_everywhere();
    // A reshard serves the visit that comes next, or the one that has just ended.
    const bool visits = !stage.is_everywhere() && !node.is(ops::kReshard);
    const int64_t slot = ready < 0 && !starts
                             ? kWhenNeeded
                             : std::max(ready, visits ? walk.slot_at(stage, node.scope, starts) : walk.slot());
    slots.push_back(slot);
    for (const ValueId result : node.results) {
      if (slot != kWhenNeeded) made[result] = slot;
    }
  }
  for (size_t n = slots.size(); n-- > 0;) {
    const Node& node = program.nodes[n];
    // A receiver must not wait for a transfer while it has earlier work to do.
    const bool is_transfer =
        node.is(ops::kReshard) && stage_of(program, node) != program.values[node.operands[0]].sharding.stage;
    if (slots[n] != kWhenNeeded && !is_transfer) continue;
    slots[n] = kWhenNeeded;
    for (const ValueId result : node.results) {
      for (const int user : users[result]) slots[n] = std::min(slots[n], slots[user]);
    }
  }
  Shape order = iota(slots.size());
  std::ranges::stable_sort(order, {}, [&](int64_t n) { return slots[n]; });
  reorder(program, order);
  return program;
}

}  // namespace plait
