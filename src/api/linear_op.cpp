#include "api/linear_op.h"

#include <torch/csrc/autograd/custom_function.h>

namespace plait {
namespace {

struct Transposed : torch::CustomClassHolder {
  explicit Transposed(TensorFunction of) : function(std::move(of)) {}
  TensorFunction function;
};

}  // namespace

// Its name is what users see as a tensor's grad_fn.
struct ShardingOp : torch::autograd::Function<ShardingOp> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const TensorFunction* function, c10::intrusive_ptr<Transposed> transposed) {
    context->saved_data["transposed"] = c10::IValue::make_capsule(std::move(transposed));
    return (*function)(input);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto& transposed = static_cast<Transposed&>(*context->saved_data["transposed"].toCapsule());
    return {transposed.function(gradients[0]), {}, {}};
  }
};

at::Tensor apply_linear(const at::Tensor& input, const TensorFunction& forward, TensorFunction transposed) {
  return ShardingOp::apply(input, &forward, c10::make_intrusive<Transposed>(std::move(transposed)));
}

}  // namespace plait
