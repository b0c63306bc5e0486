#include "device/result_types.h"

#include "device/engine.h"

namespace plait {
namespace {

using torch::jit::Stack;

// The CPU keeps a norm's statistics in its parameters' dtype, and keeps none for a batch norm in eval mode.
void correct_statistics(const NamedArguments& arguments, Stack& returns) {
  c10::ScalarType dtype = arguments.tensor("input").scalar_type();
  for (const char* name : {"weight", "bias", "running_mean"}) {
    if (const at::Tensor parameter = arguments.tensor(name); parameter.defined()) dtype = parameter.scalar_type();
  }
  const bool evaluates = arguments["training"].isBool() && !arguments["training"].toBool();
  for (const size_t r : {1, 2}) {
    const at::Tensor given = returns[r].toTensor();
    returns[r] = given.new_empty(evaluates ? std::vector<int64_t>{0} : given.sizes().vec(), dtype);
  }
}

// A GPU keeps them in the dtype in which it adds up, except for a group norm's.
void widen_statistics(const std::string& family, Stack& returns) {
  const DType given = from_torch(returns[0].toTensor().scalar_type());
  const DType dtype = family == "native_group_norm" ? given : accumulation_type(given);
  for (const size_t r : {1, 2}) returns[r] = returns[r].toTensor().to(to_torch(dtype));
}

void keep_channels_last(const NamedArguments& arguments, Stack& returns) {
  for (const char* name : {"input", "weight"}) {
    const at::MemoryFormat format = arguments.tensor(name).suggest_memory_format();
    if (format != at::MemoryFormat::Contiguous) returns[0] = returns[0].toTensor().contiguous(format);
  }
}

// ATen's Meta kernel takes bfloat16 alone.
std::optional<Stack> grouped_mm(const NamedArguments& arguments) {
  const at::Tensor a = arguments.tensor("self");
  const at::Tensor b = arguments.tensor("mat2");
  const at::Tensor offsets = arguments.tensor("offs");
  const auto is_matrices = [](const at::Tensor& x) { return x.dim() == 2 || x.dim() == 3; };
  if (!is_matrices(a) || !is_matrices(b) || a.size(-1) != b.size(-2) || a.dtype() != b.dtype() ||
      offsets.defined() == (a.dim() + b.dim() == 6) || !arguments["out_dtype"].isNone()) {
    return std::nullopt;
  }
  if (a.dim() != b.dim()) return Stack{a.new_empty({a.size(-2), b.size(-1)})};
  return Stack{a.new_empty({(a.dim() == 3 ? a : offsets).size(0), a.size(-2), b.size(-1)})};
}

}  // namespace

c10::IValue NamedArguments::operator[](const std::string& name) const {
  const std::optional<int> index = schema_.argumentIndexWithName(name);
  return index ? values_[*index] : c10::IValue();
}

at::Tensor NamedArguments::tensor(const std::string& name) const {
  const c10::IValue value = (*this)[name];
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

std::optional<Stack> result_types(const c10::OperatorHandle& op, const std::string& family,
                                  const NamedArguments& arguments) {
  if (family == "_grouped_mm") return grouped_mm(arguments);
  // These have no Meta kernel.
  if (family == "_fused_sgd" || family == "_fused_adagrad" || family == "_cummax_helper" ||
      family == "_cummin_helper")
    return Stack{};
  if (family == "_amp_update_scale") return Stack{arguments["self"]};
  if (family == "_logcumsumexp" && arguments["out"].isNone()) return Stack{arguments.tensor("self").contiguous()};
  Stack returns = arguments.all();
  try {
    op.callBoxed(returns);
  } catch (const std::exception&) {
    // Either the call is wrong, and the CPU's kernel will say so in its own words, or the Meta kernel is.
    return std::nullopt;
  }
  if (std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out)) return returns;
  const bool is_norm = family == "native_layer_norm" || family == "native_group_norm" ||
                       family == "native_batch_norm" || family == "_native_batch_norm_legit";
  if (is_norm)
    Engine::get().topology().on_gpus ? widen_statistics(family, returns) : correct_statistics(arguments, returns);
  if (family == "convolution") keep_channels_last(arguments, returns);
  if (const c10::IValue mask = arguments["output_mask"]; mask.isList()) {
    for (size_t r = 0; r < mask.toListRef().size(); ++r) {
      if (!mask.toListRef()[r].toBool()) returns[r] = at::Tensor();
    }
  }
  return returns;
}

bool secretly_writes(const std::string& family, const NamedArguments& arguments, const std::string& name) {
  if (name != "running_mean" && name != "running_var") return false;
  return family == "batch_norm_update_stats" || (family == "native_batch_norm" && arguments["training"].toBool());
}

}  // namespace plait
