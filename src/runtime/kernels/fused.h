// What the back ends' kernels for plait::fused have in common: each body's walk, tensors and numbers.
#pragma once

#include <map>
#include <mutex>

#include "ir/walk.h"
#include "runtime/kernel.h"

namespace plait {

// One body of a fused node, on one device. `Plan` is what a back end works out from the walk, and has
// `overwritable`: those of `overwritable_loads` that its order of work allows.
template <typename Plan>
struct BoundBody {
  const FusionBody* body;
  // The walk is kept from run to run, for as long as the operands' strides are.
  std::shared_ptr<const std::pair<Walk, Plan>> planned;
  // By op: where a load or a result starts, and a number's value.
  c10::SmallVector<char*, 48> addresses{};
  struct Number {
    double real;
    int64_t integer;
  };
  c10::SmallVector<Number, 48> numbers{};

  const Walk& walk() const { return planned->first; }
  const Plan& plan() const { return planned->second; }
};

// The pieces of `FusedNode::bind` that depend on no plan.
bool have_strides(c10::ArrayRef<at::Tensor> tensors, const std::vector<Geometry>& geometries);
std::vector<Geometry> geometries_of(c10::ArrayRef<at::Tensor> tensors);
// Pairs of a result and an operand whose memory it may take over, if nothing else holds that.
std::vector<std::pair<int, int>> overwritable_loads(const FusionBody& body, const Walk& walk);
std::pair<double, int64_t> evaluate_number(const FusionBody::Op& op, const c10::IValue* scalars, double a,
                                           double b);

template <typename Plan>
class FusedNode {
 public:
  explicit FusedNode(const FusionBodies& bodies) : bodies_(bodies) {}

  // Makes the frame's results, and calls `run` with each body that has elements on this device.
  void bind(Frame& frame, const auto& run) {
    size_t first_operand = 0;
    size_t first_result = 0;
    std::vector<Known>& known = known_on(frame.device);
    for (size_t b = 0; b < bodies_.size(); ++b) {
      const FusionBody& body = bodies_[b];
      Known& own = known[b];
      const auto operands = c10::ArrayRef<at::Tensor>(frame.operands)
                                .slice(first_operand, own.planned ? own.operands.size() : body.operand_count());
      if (!own.planned || !have_strides(operands, own.operands)) {
        own.operands = geometries_of(operands);
        Walk walk(body, own.operands, std::span(frame.result_shapes).subspan(first_result), frame.device);
        Plan plan(body, walk);
        own.planned = std::make_shared<std::pair<Walk, Plan>>(std::move(walk), std::move(plan));
      }
      BoundBody<Plan> bound{&body, own.planned};
      at::Tensor* results = &frame.results[first_result];
      for (const auto& [result, operand] : own.planned->second.overwritable) {
        const bool has_its_rank = operands[operand].dim() == std::ssize(bound.walk().results[result].sizes);
        if (!results[result].defined() && has_its_rank && is_own(operands[operand]))
          results[result] = operands[operand];
      }
      fill(bound, frame, operands.data(), results);
      if (!bound.walk().is_empty()) run(std::move(bound));
      first_operand += operands.size();
      first_result += own.planned->first.results.size();
    }
  }

 private:
  struct Known {
    std::vector<Geometry> operands;
    std::shared_ptr<const std::pair<Walk, Plan>> planned;
  };

  std::vector<Known>& known_on(int64_t device) {
    const std::scoped_lock lock(mutex_);
    return known_.try_emplace(device, bodies_.size()).first->second;
  }

  static void fill(BoundBody<Plan>& bound, Frame& frame, const at::Tensor* operands, at::Tensor* results) {
    const std::vector<FusionBody::Op>& ops = bound.body->ops;
    const Walk& walk = bound.walk();
    bound.addresses.resize(ops.size());
    bound.numbers.resize(ops.size());
    for (size_t i = 0; i < ops.size(); ++i) {
      const FusionBody::Op& op = ops[i];
      const int place = walk.ops[i].tensor;
      if (op.is_number) {
        const auto input = [&](int k) { return op.inputs[k] < 0 ? 0 : bound.numbers[op.inputs[k]].real; };
        std::tie(bound.numbers[i].real, bound.numbers[i].integer) =
            evaluate_number(op, frame.scalars, input(0), input(1));
      } else if (op.code == ScalarOp::load) {
        bound.addresses[i] = static_cast<char*>(operands[place].data_ptr());
      } else if (is_result(op.code)) {
        at::Tensor& result = results[place];
        if (!result.defined())
          result = frame.stream.empty(walk.results[place].sizes, walk.results[place].strides, to_torch(op.dtype));
        if (walk.is_empty() && result.numel() > 0) result.zero_();
        bound.addresses[i] = static_cast<char*>(result.data_ptr());
      }
    }
  }

  const FusionBodies& bodies_;
  std::mutex mutex_;
  std::map<int64_t, std::vector<Known>> known_;
};

}  // namespace plait
