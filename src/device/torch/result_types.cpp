#include "device/torch/result_types.h"

#include "compiler/ops/op_info.h"
#include "device/launch/engine.h"
#include "device/torch/shapes/shapes.h"

namespace plait {
namespace {

using torch::jit::Stack;

bool evaluates(const NamedArguments& arguments) {
  return arguments["training"].isBool() && !arguments["training"].toBool();
}

// The CPU keeps a norm's statistics in its parameters' dtype, and keeps none for a batch norm in eval mode.
void correct_statistics(const NamedArguments& arguments, Stack& returns) {
  c10::ScalarType dtype = arguments.tensor("input").scalar_type();
  for (const char* name : {"weight", "bias", "running_mean"}) {
    if (const at::Tensor parameter = arguments.tensor(name); parameter.defined()) dtype = parameter.scalar_type();
  }
  for (const size_t r : {1, 2}) {
    const at::Tensor given = returns[r].toTensor();
    returns[r] = new_meta(evaluates(arguments) ? Shape{0} : given.sizes().vec(), dtype);
  }
}

// A GPU keeps them in the dtype in which it adds up, except for a group norm's.
void widen_statistics(const std::string& family, const NamedArguments& arguments, Stack& returns) {
  const DType given = from_torch(returns[0].toTensor().scalar_type());
  const DType dtype = family == "native_group_norm" ? given : accumulation_type(given);
  for (const size_t r : {1, 2}) {
    const bool by_channel = family.find("batch_norm") != std::string::npos;
    // Outside training, copies of the running statistics would be taken for each device's part of a sum.
    const Shape shape = by_channel ? Shape{!evaluates(arguments) ? returns[0].toTensor().size(1) : 0}
                                   : returns[r].toTensor().sizes().vec();
    returns[r] = new_meta(shape, to_torch(dtype));
  }
}

// For a call that has failed in miniature. A Meta kernel would take a number that the dtype cannot hold.
bool refuses_a_number(const c10::OperatorHandle& op, const OpTraits& traits, const NamedArguments& arguments) {
  Stack with_ones = arguments.all();
  bool has_numbers = false;
  for (size_t i = 0; i < with_ones.size(); ++i) {
    if (!traits.arguments[i].lifted || !(with_ones[i].isDouble() || with_ones[i].isInt())) continue;
    with_ones[i] = with_ones[i].isInt() ? c10::IValue(1) : c10::IValue(1.0);
    has_numbers = true;
  }
  return has_numbers && types_in_miniature(op, traits, {op.schema(), with_ones});
}

std::optional<Stack> uncorrected_types(const c10::OperatorHandle& op, const OpTraits& traits,
                                       const NamedArguments& arguments) {
  if (std::optional<Stack> returns = types_by_formula(op, traits, arguments)) return returns;
  // Its formula declines only what is empty or wrong, and some releases' Meta kernels let wrong calls through.
  if (traits.family == "convolution") return std::nullopt;
  if (std::optional<Stack> returns = types_in_miniature(op, traits, arguments)) return returns;
  if (refuses_a_number(op, traits, arguments)) return std::nullopt;
  try {
    Stack returns = arguments.all();
    op.callBoxed(returns);
    return returns;
  } catch (const c10::NotImplementedError&) {
    // There is no Meta kernel, as for many ops in a process without Python.
    const bool can_split = op_info(traits.family).rule && !op.hasTag(at::Tag::dynamic_output_shape);
    return can_split ? types_at_full_size(op, traits, arguments) : std::nullopt;
  } catch (const std::exception& error) {
    if (!Engine::get().dismiss(error)) throw;
    // Either the call is wrong, and the CPU's kernel will say so in its own words, or the Meta kernel is.
    return std::nullopt;
  }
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

std::vector<int64_t> NamedArguments::integers(const std::string& name) const {
  const c10::IValue value = (*this)[name];
  if (value.isInt()) return {value.toInt()};
  std::vector<int64_t> items;
  for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>())
    items.push_back(item.toInt());
  return items;
}

std::optional<Stack> result_types(const c10::OperatorHandle& op, const OpTraits& traits,
                                  const NamedArguments& arguments) {
  std::optional<Stack> found = uncorrected_types(op, traits, arguments);
  if (!found) return std::nullopt;
  Stack returns = std::move(*found);
  const std::string& family = traits.family;
  if (std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out)) return returns;
  const bool is_norm = family == "native_layer_norm" || family == "native_group_norm" ||
                       family == "native_batch_norm" || family == "_native_batch_norm_legit" ||
                       family == "_batch_norm_with_update";
  if (is_norm)
    Engine::get().topology().platform->widens_statistics ? widen_statistics(family, arguments, returns)
                                                         : correct_statistics(arguments, returns);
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
