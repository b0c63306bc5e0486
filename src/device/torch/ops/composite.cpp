// Ops that are recorded as other ops, because those can be split or because the CPU has no kernel for them.
#include "device/record/lazy.h"
#include "device/torch/ops/ops.h"
#include "device/torch/record_op.h"

namespace plait {
namespace {

using at::Tensor;
using torch::jit::Stack;

// A fused optimizer takes lists of unrelated tensors. One op a parameter is pointwise.
void one_parameter_at_a_time(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  for (size_t i = 0; i < arguments[0].toListRef().size(); ++i) {
    Stack single = arguments;
    for (c10::IValue& argument : single) {
      if (argument.isTensorList() && !argument.toListRef().empty()) {
        argument = std::vector{argument.toListRef()[i].toTensor()};
      }
    }
    record_op(op, &single);
  }
}

void unscale(at::TensorList gradients, Tensor& found_inf, const Tensor& inverse_scale) {
  for (const Tensor& gradient : gradients) {
    found_inf.masked_fill_(gradient.isfinite().all().logical_not(), 1);
    gradient.mul_(inverse_scale.reshape({}));
  }
}

// x[mask] = value is pointwise.
void index_put(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const Tensor self = arguments[0].toTensor();
  const auto indices = arguments[1].toListRef();
  const Tensor value = arguments[2].toTensor();
  Tensor mask = indices.size() == 1 && indices[0].isTensor() ? indices[0].toTensor() : Tensor();
  const bool fills = mask.defined() && mask.scalar_type() == at::kBool && value.dim() == 0 && is_plait(self) &&
                     !arguments[3].toBool() && value.dtype() == self.dtype() && mask.dim() <= self.dim() &&
                     mask.sizes() == self.sizes().slice(0, mask.dim());
  if (!fills) return record_op(op, stack);
  while (mask.dim() < self.dim()) mask = mask.unsqueeze(-1);
  self.masked_fill_(mask.to(self.device()), value);
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(self);
}

Tensor plus(const Tensor& gates, const std::optional<Tensor>& bias) {
  return bias && bias->defined() ? gates.add(*bias) : gates;
}

// These two are differentiated through the ops that they call, so their workspaces stay empty.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& from_input, const Tensor& from_hidden,
                                             const Tensor& cell, const std::optional<Tensor>& input_bias,
                                             const std::optional<Tensor>& hidden_bias) {
  const std::vector<Tensor> gates = plus(from_input, input_bias).add(plus(from_hidden, hidden_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid().mul(cell).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(next.tanh()), next, cell.new_empty({0})};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& from_input, const Tensor& from_hidden, const Tensor& hidden,
                                    const std::optional<Tensor>& input_bias,
                                    const std::optional<Tensor>& hidden_bias) {
  const std::vector<Tensor> x = plus(from_input, input_bias).chunk(3, 1);
  const std::vector<Tensor> h = plus(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor candidate = x[2].add(x[0].add(h[0]).sigmoid().mul(h[2])).tanh();
  return {hidden.sub(candidate).mul(x[1].add(h[1]).sigmoid()).add(candidate), hidden.new_empty({0})};
}

}  // namespace

void add_composite_ops(OpRegistry& registry) {
  for (const std::string optimizer : {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}) {
    registry.add(optimizer, torch::CppFunction::makeFromBoxedFunction<&one_parameter_at_a_time>());
    registry.add(optimizer + ".tensor_lr", torch::CppFunction::makeFromBoxedFunction<&one_parameter_at_a_time>());
  }
  registry.add("_amp_foreach_non_finite_check_and_unscale_", unscale);
  registry.add("_index_put_impl_", torch::CppFunction::makeFromBoxedFunction<&index_put>());
}

void add_recurrent_ops(OpRegistry& registry) {
  registry.add("_thnn_fused_lstm_cell", lstm_cell);
  registry.add("_thnn_fused_gru_cell", gru_cell);
}

}  // namespace plait
