// The boxed kernel behind every ATen op on the device.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace plait {

// Puts the op on the trace, or runs it on the host if it cannot be recorded.
void record_op(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace plait
