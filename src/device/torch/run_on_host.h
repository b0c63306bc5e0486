// For the ops that cannot be recorded.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace plait {

// Flushes the graph, and runs the op's CPU kernel on whole tensors.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace plait
