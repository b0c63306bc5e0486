#include "device/torch/record_op.h"

#include <ATen/ScalarOps.h>
#include <ATen/native/Resize.h>

#include <bit>
#include <unordered_set>

#include "base/hash.h"
#include "device/record/recorder.h"
#include "device/torch/infer.h"
#include "device/torch/run_on_host.h"
#include "device/torch/transfer.h"
#include "runtime/kernels/checks.h"

namespace plait {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

enum Kind : uint8_t { kNone, kTensor, kList, kBool, kInt, kDouble, kComplex, kText, kOther };

void append_value(Key& key, const c10::IValue& value, bool lifted) {
  const auto add = [&](Kind kind, auto... numbers) {
    key.push_back(kind);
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

// Kernels refuse a number by its sign, or because a dtype cannot hold it. Numbers of one class fare alike.
int64_t class_of(const c10::Scalar& number) {
  static constexpr std::array kLimits{
      0.0,     1.0,        127.0,  128.0,  255.0,      32767.0,        32768.0,
      65504.0, 0x1p31 - 1, 0x1p31, 0x1p63, 0x1.fep127, 0x1.fffffep127, std::numeric_limits<double>::max()};
  const double value = number.toComplexDouble().real();
  if (std::isnan(value)) return std::ssize(kLimits) + 1;
  const int64_t size = std::ranges::lower_bound(kLimits, std::abs(value)) - kLimits.begin();
  return value < 0 ? -size : size;
}

SignaturePtr signature_for(const c10::OperatorHandle& op, const OpTraits& traits, Arguments arguments) {
  thread_local Key key;
  key.assign({traits.name_hash, static_cast<int64_t>(c10::get_default_dtype_as_scalartype())});
  for (size_t i = 0; i < arguments.size(); ++i) append_value(key, arguments[i], traits.arguments[i].lifted);
  // A lifted number of a new class has the op tried again, but makes no new program.
  const size_t length = key.size();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (traits.arguments[i].lifted && arguments[i].isScalar()) key.push_back(class_of(arguments[i].toScalar()));
  }
  if (SignaturePtr known = Engine::get().find_signature(key)) return known;
  Key own = key;  // the Meta kernel may record ops of its own
  Signature signature = infer_signature(op, traits, arguments);
  // Other numbers may be taken.
  if (!signature.call && own.size() > length) return nullptr;
  signature.id = static_cast<int64_t>(hash_bytes(own.data(), length * sizeof(int64_t)));
  return Recorder().signatures().insert(std::move(own), std::move(signature));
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

bool is_python_float(const c10::IValue& value) {
  return value.isDouble() ||
         (value.isTensor() && value.toTensor().defined() && value.toTensor().is_floating_point() &&
          value.toTensor().unsafeGetTensorImpl()->is_wrapped_number());
}

// For a pointwise op on integers.
bool computes_in_default_dtype(const c10::OperatorHandle& op, const OpTraits& traits, const Signature& signature,
                               Arguments arguments) {
  const DType result = signature.results[0]->type.dtype;
  if (result == DType::boolean) {
    static const std::unordered_set<std::string_view> comparisons{"eq", "ne", "lt", "le", "gt", "ge"};
    return comparisons.contains(traits.family) && std::ranges::any_of(arguments, is_python_float);
  }
  if (!traits.arguments.back().out) return to_torch(result) == c10::get_default_dtype_as_scalartype();
  if (is_integral(result) || !arguments.back().isTensor()) return false;
  // Only an op that computes in integers can give its result as those.
  torch::jit::Stack trial = arguments.vec();
  trial.back() = new_empty_tensor({0}, {1}, at::kLong);
  const SignaturePtr in_integers = signature_for(op, traits, trial);
  return !in_integers || !in_integers->call;
}

// An op that turns integers into floats would use the default dtype of the time when it runs. Gives whether an
// argument was converted.
bool promote_integers(const c10::OperatorHandle& op, const OpTraits& traits, const Signature& signature,
                      c10::IValue* arguments) {
  if (!traits.pointwise || signature.results.empty()) return false;
  c10::SmallVector<size_t, 4> integers;
  for (size_t i = 0; i < traits.arguments.size(); ++i) {
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined() || traits.arguments[i].out) continue;
    const at::Tensor& tensor = arguments[i].toTensor();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) continue;
    // A float among them has decided the dtype.
    if (!at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true) || traits.arguments[i].written)
      return false;
    if (is_plait(tensor) && signature.call->arguments[i].name != "condition") integers.push_back(i);
  }
  if (integers.empty() ||
      !computes_in_default_dtype(op, traits, signature, Arguments(arguments, traits.arguments.size())))
    return false;
  for (const size_t i : integers) arguments[i] = arguments[i].toTensor().to(c10::get_default_dtype_as_scalartype());
  return true;
}

void resize_out_arguments(const Signature& signature, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Argument& argument = signature.call->arguments[i];
    if (!std::holds_alternative<Fresh>(argument.value)) continue;
    const Layout& layout = *signature.results[argument.written_result];
    const at::Tensor& out = arguments[i].toTensor();
    if (at::native::resize_output(out, layout.type.shape)) out.as_strided_(layout.type.shape, layout.strides);
  }
}

// Ids that came from the host can be checked now. Python then stops where it would on the CPU, before an optimizer
// has counted the step or made state from its gradients.
SignaturePtr with_ids_checked(Recorder& recorder, const SignaturePtr& signature, const Lazies& operands) {
  bool is_shown = !signature->bounds.empty();
  for (const IndexBounds& bounds : signature->bounds) {
    const std::optional<IntegerRange>& range = operands[bounds.operand]->range;
    if (!range || (!range->is_exact && range->outside(bounds)))
      recorder.find_exact_range(*operands[bounds.operand]);
    const std::optional<int64_t> bad = range ? range->outside(bounds) : std::nullopt;
    if (range && bad && range->is_exact && bad != bounds.ignored)
      refuse_index(bounds.message, bounds.is_index_error, *bad);
    is_shown &= range && !bad;
  }
  return is_shown ? signature->in_bounds : signature;
}

// Gives a tensor for each result that is not written to an argument.
Tensors record(const SignaturePtr& signature, Arguments arguments, HostValues host) {
  const std::vector<Argument>& formals = signature->call->arguments;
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
  const SignaturePtr checked = with_ids_checked(recorder, signature, operands);
  Lazies results = recorder.append(checked, std::move(operands), std::move(host.scalars));
  for (size_t i = 0; i < arguments.size(); ++i) {
    int result = formals[i].written_result;
    if (result < 0) continue;
    for_each_tensor(arguments[i],
                    [&](const at::Tensor& tensor) { recorder.write(tensor, std::move(results[result++])); });
  }
  Tensors tensors(results.size());
  for (size_t r = 0; r < results.size(); ++r) {
    if (results[r] && results[r]->type->dtype != DType::absent)
      tensors[r] = new_tensor(signature->results[r], results[r]);
  }
  return tensors;
}

// As in `zeros_like(x, device="cpu")`.
bool names_another_device(Arguments arguments) {
  return std::ranges::any_of(
      arguments, [](const c10::IValue& value) { return value.isDevice() && !value.toDevice().is_privateuseone(); });
}

}  // namespace

void record_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!op.operator_name().name.starts_with("aten::")) return run_on_host(op, stack);
  const OpTraits& traits = traits_of(op);
  const size_t count = traits.arguments.size();
  const Arguments arguments = torch::jit::last(*stack, count);
  if (names_another_device(arguments)) {
    constexpr c10::DispatchKey kComposite = c10::DispatchKey::CompositeExplicitAutograd;
    return op.hasKernelForDispatchKey(kComposite) ? op.callBoxedForDispatchKey(kComposite, *stack)
                                                  : run_on_host(op, stack);
  }
  Engine::get().flush_if_due(arguments);
  SignaturePtr signature = traits.runs_on_host ? nullptr : signature_for(op, traits, arguments);
  if (signature && signature->call &&
      promote_integers(op, traits, *signature, stack->data() + stack->size() - count))
    signature = signature_for(op, traits, arguments);
  if (!signature || !signature->call) return run_on_host(op, stack);

  HostValues host(traits, *signature->call, arguments);
  resize_out_arguments(*signature, arguments);
  Tensors results = record(signature, arguments, std::move(host));
  for (size_t i = 0; i < count; ++i) {
    const int result = signature->call->arguments[i].written_result;
    if (result >= 0 && arguments[i].isTensor()) results[result] = arguments[i].toTensor();
  }
  torch::jit::drop(*stack, count);
  auto* next = results.begin();
  for (const int length : signature->return_lengths) {
    if (length < 0) {
      stack->emplace_back(std::move(*next++));
    } else {
      stack->emplace_back(std::vector<at::Tensor>(next, next + length));
      next += length;
    }
  }
}

}  // namespace plait
