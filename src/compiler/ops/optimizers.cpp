// PyTorch's fused optimizers, which are recorded one parameter at a time.
#include "compiler/ops/families.h"

namespace plait::rules {
namespace {

using enum ScalarOp;

std::optional<Fusible> plain_adam(const Op& op) {
  const bool is_plain = !op.flag("amsgrad") && !op.tensor("grad_scale") && !op.tensor("found_inf") &&
                        op.tensors("self").size() == 1 && op.results().size() == 4;
  return is_plain ? std::optional(Fusible{.even_alone = true}) : std::nullopt;
}

// The results are the parameter, its gradient and the two moments.
std::vector<Element> adam(BodyWriter& w, const Op& op) {
  const auto tensor = [&](const char* name) { return w.as(w.operand(op.tensors(name)[0].index), false); };
  const Element rate = w.argument("lr");
  const Element decay = w.argument("weight_decay");
  const Element beta1 = w.argument("beta1");
  const Element beta2 = w.argument("beta2");
  Element parameter = tensor("self");
  Element gradient = op.flag("maximize") ? -tensor("grads") : tensor("grads");
  if (op.family() == "_fused_adamw") {
    parameter = parameter * (rate * decay).one_minus();
  } else {
    gradient = decay.map(ne, w.constant(0)).select(parameter.times_plus(decay, gradient), gradient);
  }
  const Element mean = lerp(tensor("exp_avgs"), gradient, beta1.one_minus());
  const Element square = (gradient * beta2.one_minus()).times_plus(gradient, tensor("exp_avg_sqs") * beta2);
  // 1 - beta ^ step, which would lose most of its digits if it were worked out so in float32.
  const auto correction = [&](Element beta) { return -(tensor("state_steps") * beta.map(log)).map(expm1); };
  const Element spread = square.map(sqrt) / correction(beta2).map(sqrt) + w.argument("eps");
  return {parameter - rate / correction(beta1) * mean / spread, tensor("grads"), mean, square};
}

}  // namespace

void add_optimizers(OpTable& table) {
  const OpTable::Names optimizers{"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"};
  table.add(optimizers, pointwise);
  table.set(optimizers, &OpInfo::lifted,
            {"lr", "lr_decay", "beta1", "beta2", "momentum", "dampening", "weight_decay", "eps"});
  table.set({"_fused_adam", "_fused_adamw"}, &OpInfo::fusion, {plain_adam, adam});
}

}  // namespace plait::rules
