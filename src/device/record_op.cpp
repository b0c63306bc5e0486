#include "device/record_op.h"

#include <ATen/ScalarOps.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>

#include <bit>

#include "device/generator.h"
#include "device/infer.h"
#include "device/recorder.h"
#include "device/transfer.h"

namespace plait {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

enum Tag : uint8_t { kNone, kTensor, kList, kBool, kInt, kDouble, kComplex, kText, kOther };

void append_value(Key& key, const c10::IValue& value, bool lifted) {
  const auto add = [&](Tag tag, auto... numbers) {
    key.push_back(tag);
    if (!lifted) (key.push_back(std::bit_cast<int64_t>(numbers)), ...);
  };
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    key.push_back(kTensor + (tensor.is_cpu() ? 16 : 0) +
                  (tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 32 : 0));
    append_geometry(key, tensor);
  } else if (value.isList()) {
    key.insert(key.end(), {kList, static_cast<int64_t>(value.toListRef().size())});
    for (const c10::IValue& item : value.toListRef()) append_value(key, item, false);
  } else if (value.isBool()) {
    add(kBool, static_cast<int64_t>(value.toBool()));
  } else if (value.isInt()) {
    add(kInt, value.toInt());
  } else if (value.isDouble()) {
    add(kDouble, value.toDouble());
  } else if (value.isComplexDouble()) {
    add(kComplex, value.toComplexDouble().real(), value.toComplexDouble().imag());
  } else if (value.isString()) {
    key.push_back(kText);
    append_list(key, value.toStringRef());
  } else {
    key.push_back(value.isNone() ? kNone : kOther);
  }
}

RecipePtr recipe_for(const c10::OperatorHandle& op, const OpTraits& traits, Arguments arguments) {
  thread_local Key key;
  key.assign({traits.name_hash, static_cast<int64_t>(c10::get_default_dtype_as_scalartype())});
  for (size_t i = 0; i < arguments.size(); ++i) append_value(key, arguments[i], traits.arguments[i].lifted);
  if (RecipePtr known = Engine::get().find_recipe(key)) return known;
  Key own = key;  // the Meta kernel may record ops of its own
  Recipe recipe = infer_recipe(op, traits, arguments);
  return Recorder().recipes().insert(std::move(own), std::move(recipe));
}

// CPU tensors may change before the graph runs, so their values are taken now.
struct HostValues {
  Scalars scalars;
  // In the order in which they appear among the operands.
  c10::SmallVector<at::Tensor, 2> uploads;

  HostValues(const OpTraits& traits, const Call& call, Arguments arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::IValue& value = arguments[i];
      if (std::holds_alternative<Lifted>(call.arguments[i].value)) {
        const bool is_private = !value.isTensor() || value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
        scalars.push_back(is_private ? value : snapshot(value.toTensor()));
        continue;
      }
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        if (!tensor.defined() || is_plait(tensor)) return;
        const OpTraits::Argument& about = traits.arguments[i];
        TORCH_CHECK(tensor.is_cpu() && !about.written &&
                        (tensor.dim() == 0 || tensor.numel() == 0 || about.takes_cpu_indices),
                    "Expected all tensors to be on the same device, but ", traits.name, " got '",
                    call.arguments[i].name, "' on ", tensor.device(),
                    " and others on plait:0. Move it with .to(plait.device()).");
        uploads.push_back(snapshot(tensor));
      });
    }
  }
};

// An op that turns integers into floats would use the default dtype of the time when it runs.
void promote_integers(const OpTraits& traits, const Recipe& recipe, torch::jit::Stack& stack, size_t first) {
  const c10::ScalarType wanted = c10::get_default_dtype_as_scalartype();
  if (!traits.pointwise || wanted == at::kFloat || recipe.results.empty()) return;
  if (to_torch(recipe.results[0]->type.dtype) != wanted) return;
  const auto is_integers = [](const c10::IValue& value) {
    return value.isTensor() && is_plait(value.toTensor()) &&
           at::isIntegralType(value.toTensor().scalar_type(), true);
  };
  const auto is_floats = [&](const c10::IValue& value) {
    return value.isTensor() && is_plait(value.toTensor()) && !is_integers(value);
  };
  const auto arguments = std::ranges::subrange(stack.begin() + static_cast<int64_t>(first), stack.end());
  if (std::ranges::any_of(arguments, is_floats)) return;
  for (c10::IValue& value : arguments) {
    if (is_integers(value)) value = value.toTensor().to(wanted);
  }
}

void resize_out_arguments(const Recipe& recipe, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Argument& argument = recipe.call->arguments[i];
    if (!std::holds_alternative<Fresh>(argument.value)) continue;
    const Layout& layout = *recipe.results[argument.written_result];
    const at::Tensor& out = arguments[i].toTensor();
    if (at::native::resize_output(out, layout.type.shape)) out.as_strided_(layout.type.shape, layout.strides);
  }
}

// Ids that came from the host can be checked now. Python then stops where it would on the CPU, before an optimizer
// has counted the step or made state from its gradients.
void check_known_ids(const OpTraits& traits, const Lazies& operands, Arguments arguments) {
  const auto extremes = operands.size() < 2 ? std::nullopt : operands[1]->extremes;
  if (!extremes) return;
  const auto [least, greatest] = *extremes;
  const Shape& shape = operands[0]->type->shape;
  if (traits.family == "embedding") {
    TORCH_CHECK_INDEX(least >= 0 && greatest < shape[0], "index out of range in self");
  } else if (traits.family == "nll_loss_forward") {
    for (const int64_t id : {least, greatest}) {
      TORCH_CHECK_INDEX((id >= 0 && id < shape.back()) || id == arguments[4].toInt(), "Target ", id,
                        " is out of bounds.");
    }
  }
}

// Gives a tensor for each result that is not written to an argument.
Tensors record(const OpTraits& traits, const RecipePtr& recipe, Arguments arguments, HostValues host) {
  const std::vector<Argument>& formals = recipe->call->arguments;
  Recorder recorder;
  Lazies operands;
  size_t next_upload = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!std::holds_alternative<Operand>(formals[i].value) && !std::holds_alternative<Operands>(formals[i].value))
      continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (!tensor.defined()) return;
      operands.push_back(is_plait(tensor) ? recorder.read(tensor) : recorder.upload(host.uploads[next_upload++]));
    });
  }
  check_known_ids(traits, operands, arguments);
  Lazies results = recorder.append(recipe, std::move(operands), std::move(host.scalars));
  for (size_t i = 0; i < arguments.size(); ++i) {
    int result = formals[i].written_result;
    if (result < 0) continue;
    for_each_tensor(arguments[i],
                    [&](const at::Tensor& tensor) { recorder.write(tensor, std::move(results[result++])); });
  }
  Tensors tensors(results.size());
  for (size_t r = 0; r < results.size(); ++r) {
    if (results[r] && results[r]->type->dtype != DType::absent)
      tensors[r] = new_tensor(recipe->results[r], results[r]);
  }
  return tensors;
}

bool is_split(const c10::IValue& argument) {
  bool split = false;
  for_each_tensor(argument, [&](const at::Tensor& tensor) {
    if (!is_plait(tensor)) return;
    Engine::get().materialize(tensor);
    const Recorder lock;
    const LazyPtr& value = cell_of(tensor).content().value;
    split |= value && value->known_placement() && value->known_placement()->sharding.is_tiled();
  });
  return split;
}

}  // namespace

void record_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!op.operator_name().name.starts_with("aten::")) return run_on_host(op, stack);
  const OpTraits& traits = traits_of(op);
  const size_t count = traits.arguments.size();
  const size_t first = stack->size() - count;
  const Arguments arguments = torch::jit::last(*stack, count);
  Engine::get().cut_if_due(arguments);
  RecipePtr recipe = traits.runs_on_host ? nullptr : recipe_for(op, traits, arguments);
  if (!recipe || !recipe->call) return run_on_host(op, stack);
  if (c10::get_default_dtype_as_scalartype() != at::kFloat) {
    promote_integers(traits, *recipe, *stack, first);
    recipe = recipe_for(op, traits, arguments);
  }

  HostValues host(traits, *recipe->call, arguments);
  resize_out_arguments(*recipe, arguments);
  Tensors results = record(traits, recipe, arguments, std::move(host));
  for (size_t i = 0; i < count; ++i) {
    const int result = recipe->call->arguments[i].written_result;
    if (result >= 0 && arguments[i].isTensor()) results[result] = arguments[i].toTensor();
  }
  torch::jit::drop(*stack, count);
  auto* next = results.begin();
  for (const int length : recipe->return_lengths) {
    if (length < 0) {
      stack->emplace_back(std::move(*next++));
    } else {
      stack->emplace_back(std::vector<at::Tensor>(next, next + length));
      next += length;
    }
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  bool gathers = false;
  for (size_t i = 0; i < formals.size(); ++i) {
    c10::IValue& argument = torch::jit::peek(*stack, i, formals.size());
    gathers |= is_split(argument);
    if (formals[i].name() == "generator") argument = host_generator(argument.toOptional<at::Generator>());
  }
  const bool gives_tensors =
      op.schema().returns().empty() || op.schema().returns()[0].type()->cast<c10::TensorType>();
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  if (gathers && gives_tensors) Engine::get().count_gathered(full_name(op));
}

}  // namespace plait
