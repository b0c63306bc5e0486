// Records a function's ops once, and from then on puts them all on the trace as one entry.
#pragma once

#include <functional>
#include <variant>

#include "device/record/trace.h"

namespace plait {

class CapturedFunction {
 public:
  using Result = std::variant<std::monostate, at::Tensor, int64_t>;
  using Results = std::vector<Result>;
  using Function = std::function<Results(const std::vector<at::Tensor>&)>;

  // What `function` would give. Its ops may depend only on `numbers` and on the inputs' shapes, strides and dtypes,
  // and it has no effect other than drawing random numbers. Gives nothing, and has changed nothing, if it must be
  // run op by op, as when it reads a value or writes to an input.
  std::optional<Results> call(const Function& function, const std::vector<at::Tensor>& inputs, const Key& numbers);

 private:
  struct Plan;
  using PlanPtr = std::shared_ptr<const Plan>;

  static PlanPtr capture(const Function& function, const std::vector<at::Tensor>& inputs);
  static Results replay(const Plan& plan, const std::vector<at::Tensor>& inputs);

  // Guarded by the engine's mutex. Null for what cannot be captured.
  Cache<PlanPtr> plans_{64};
};

}  // namespace plait
