#include "device/torch/run_on_host.h"

#include <ATen/native/CPUFallback.h>

#include "device/record/recorder.h"
#include "device/torch/generator.h"
#include "device/torch/infer.h"

namespace plait {
namespace {

bool is_split(const c10::IValue& argument, const c10::OperatorHandle& op) {
  bool split = false;
  for_each_tensor(argument, [&](const at::Tensor& tensor) {
    if (!is_plait(tensor)) return;
    Engine::get().materialize(tensor);
    const Recorder lock;
    const LazyPtr& value = cell_of(tensor).content().value;
    TORCH_CHECK_VALUE(!value || !value->per_device, "plait: ", full_name(op),
                      " runs on the host, or refuses these arguments, so it cannot take a per-device tensor, which "
                      "has a different value on each device. Call it outside shard_map.");
    split |= value && value->known_constraint() && value->known_constraint()->sharding.is_tiled();
  });
  return split;
}

}  // namespace

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  bool gathers = false;
  for (size_t i = 0; i < formals.size(); ++i) {
    c10::IValue& argument = torch::jit::peek(*stack, i, formals.size());
    gathers |= is_split(argument, op);
    if (formals[i].name() == "generator") argument = host_generator(argument.toOptional<at::Generator>());
  }
  const bool gives_tensors =
      op.schema().returns().empty() || op.schema().returns()[0].type()->cast<c10::TensorType>();
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  Engine::get().count_on_host(full_name(op), gathers && gives_tensors);
}

}  // namespace plait
