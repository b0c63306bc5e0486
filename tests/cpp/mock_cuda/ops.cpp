// ATen's ops: the CPU's kernels, with CUDA's refusals, layouts and waits.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <Python.h>

#include "install.h"
#include "settings.h"
#include "tensors.h"

namespace mock {
namespace {

using at::Tensor;
using c10::IValue;
using Arguments = c10::ArrayRef<IValue>;

bool has(std::string_view name, std::string_view part) { return name.find(part) != std::string_view::npos; }
bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool is_channels_last(const Tensor& tensor) {
  return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

const char* layout_of(const Tensor& tensor) {
  if (tensor.is_contiguous()) return "contiguous";
  return tensor.is_contiguous(tensor.suggest_memory_format()) ? "channels_last" : "strided";
}

// Otherwise PyTorch or the driver goes through a buffer, and the host waits.
bool is_direct(const Tensor& host, const Tensor& device) {
  const bool is_one_run =
      host.is_contiguous() || (host.is_non_overlapping_and_dense() && host.strides() == device.strides());
  return host.numel() == device.numel() && is_one_run &&
         is_pinned(std::bit_cast<uint64_t>(host.const_data_ptr()), static_cast<int64_t>(host.nbytes()));
}

// As PyTorch does it: on the source's stream, and after and before the target's.
Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.numel() == 0) return target;
  const StreamId stream = stream_on((source.is_cuda() ? source : target).device());
  const bool is_peer = source.is_cuda() && target.is_cuda() && source.device() != target.device();
  const char* name = source.is_cpu() ? "upload" : target.is_cpu() ? "download" : is_peer ? "peer_copy" : "copy_";
  journal.add(Launch{name, {layout_of(target), layout_of(source)}});
  const Tensor from = opened(source, stream, false, name);
  if (is_peer) timeline.stream_waits(stream, timeline.now(stream_on(target.device())));
  opened(target, stream, true, name).copy_(from);
  if (is_peer) timeline.stream_waits(stream_on(target.device()), timeline.now(stream));
  if (target.is_cpu() && !(non_blocking && is_direct(target, source))) host_waits(timeline.now(stream), name);
  if (source.is_cpu() && !non_blocking) host_waits(timeline.now(stream), name);
  // The driver may wait for the stream, but does not promise to.
  if (source.is_cpu() && non_blocking && !is_direct(source, target)) journal.add_wait("pageable upload");
  return target;
}

c10::Scalar item(const Tensor& tensor) {
  const c10::Scalar value = read(tensor, tensor.device(), "item").item();
  host_waits(timeline.now(stream_on(tensor.device())), "item");
  return value;
}

// Unlike the CPU's, it takes integers. Its sums of floats are atomic.
Tensor histc(const Tensor& tensor, int64_t bins, const c10::Scalar& least, const c10::Scalar& greatest) {
  if (tensor.is_floating_point())
    at::globalContext().alertNotDeterministic("_histc_cuda with floating point input");
  journal.add(Launch{"histc", {layout_of(tensor)}});
  const Tensor values = read(tensor, tensor.device(), "histc");
  if (least.toDouble() == greatest.toDouble()) host_waits(timeline.now(stream_on(tensor.device())), "histc");
  const Tensor counts = (values.is_floating_point() ? values : values.to(at::kDouble)).histc(bins, least, greatest);
  return on_gpu(counts.to(tensor.scalar_type()), tensor.device());
}

Tensor& histc_out(const Tensor& tensor, int64_t bins, const c10::Scalar& least, const c10::Scalar& greatest,
                  Tensor& out) {
  out.set_data(histc(tensor, bins, least, greatest));
  return out;
}

void refuse_what_cuda_lacks(const std::string& name, Arguments arguments) {
  if (has(name, "_for_cpu")) fail(name + " has no CUDA kernel");
  const bool needs_reals = is_one_of(name, {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "addbmm",
                                            "addbmm_", "addmv", "addmv_", "dot", "vdot"}) ||
                           name.starts_with("convolution") || has(name, "_pool");
  if (!needs_reals || !arguments[0].isTensor()) return;
  const c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(!c10::isIntegralType(dtype, true), '"', name, "_cuda\" not implemented for '", dtype,
                              "'");
}

int64_t count_masks(const IValue& indices) {
  return std::ranges::count_if(indices.toListRef(), [](const IValue& index) {
    return index.isTensor() && index.toTensor().defined() &&
           (index.toTensor().scalar_type() == at::kBool || index.toTensor().scalar_type() == at::kByte);
  });
}

// The host must see the data to know a result or its shape.
bool makes_host_wait(const std::string& name, Arguments arguments) {
  if (name == "index") return count_masks(arguments[1]) > 0;
  if (name == "_index_put_impl_") {
    const bool is_masked_fill =
        arguments[1].toListRef().size() == 1 && arguments[2].toTensor().is_cpu() && !arguments[3].toBool();
    return count_masks(arguments[1]) > 0 && !is_masked_fill;
  }
  if (name == "repeat_interleave") return arguments[1].isNone();
  return is_one_of(name, {"nonzero", "masked_select", "bincount", "equal"}) || has(name, "unique");
}

// cuDNN's results are channels-last if the input or the weight is.
std::optional<at::MemoryFormat> forced_format(const std::string& name, Arguments arguments) {
  if (!is_one_of(name, {"convolution", "convolution_backward"})) return std::nullopt;
  for (const IValue& operand : arguments.slice(name == "convolution" ? 0 : 1, 2)) {
    if (is_channels_last(operand.toTensor())) return operand.toTensor().suggest_memory_format();
  }
  return at::MemoryFormat::Contiguous;
}

void take_gil() { PyGILState_Release(PyGILState_Ensure()); }

// One op's tensors, on their way to the CPU's kernel and back.
class Call {
 public:
  explicit Call(const std::string& name) : launch_{name} {}

  IValue open(const IValue& value, bool writes) {
    if (value.isList()) return each_of(value, [&](const IValue& item) { return open(item, writes); });
    if (value.isDevice() && value.toDevice().is_cuda()) {
      gpu_ = value.toDevice();
      return c10::Device(c10::kCPU);
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    if (tensor.is_cpu() && tensor.dim() == 0 && !writes) return value;
    if (!tensor.is_cuda() || gpu_.value_or(tensor.device()) != tensor.device())
      fail(launch_.name + " has tensors of several devices");
    gpu_ = tensor.device();
    launch_.layouts.push_back(layout_of(tensor));
    Tensor here = opened(tensor, stream(), writes, launch_.name);
    if (here.numel() == 0) here = here.new_empty(here.sizes());  // it may be resized
    return writes ? written_.emplace_back(tensor, here).second : here;
  }

  void resize_written() {
    for (const auto& [tensor, here] : written_) {
      has_results_ |= here.numel() > 0;
      if (tensor.sizes() != here.sizes())
        tensor.unsafeGetTensorImpl()->shallow_copy_from(on_gpu(here, tensor.device()).getIntrusivePtr());
    }
  }

  IValue close(const IValue& value, std::optional<at::MemoryFormat> format) {
    if (value.isList()) return each_of(value, [&](const IValue& item) { return close(item, format); });
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& result = value.toTensor();
    const auto own = std::ranges::find_if(written_, [&](const auto& pair) { return pair.second.is_same(result); });
    if (own != written_.end()) return own->first;
    has_results_ |= result.numel() > 0;
    return on_gpu(format && result.dim() >= 4 ? result.contiguous(*format) : result, gpu_.value_or(c10::kCUDA));
  }

  StreamId stream() const { return stream_on(gpu_.value_or(c10::kCUDA)); }

  // Nothing is launched for empty results, nor to change only a tensor's shape.
  void count() const {
    const std::string& name = launch_.name;
    if ((has_results_ && !is_one_of(name, {"resize_", "set_"})) || is_one_of(name, {"_assert_async", "equal"}))
      journal.add(launch_);
  }

 private:
  static IValue each_of(const IValue& list, const std::function<IValue(const IValue&)>& change) {
    c10::impl::GenericList items(list.toList().elementType());
    for (const IValue& item : list.toListRef()) items.push_back(change(item));
    return items;
  }

  Launch launch_;
  std::optional<c10::Device> gpu_;
  // Each on the GPU, and opened.
  std::vector<std::pair<Tensor, Tensor>> written_;
  bool has_results_ = false;
};

// Only CUDA has these.
bool is_wide_matmul(const c10::OperatorHandle& op) {
  return is_one_of(c10::toString(op.operator_name()),
                   {"aten::mm.dtype", "aten::mm.dtype_out", "aten::bmm.dtype", "aten::addmm.dtype_out"});
}

void multiply_wide(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const torch::jit::Stack arguments = torch::jit::pop(stack, op.schema().arguments().size());
  const size_t first = op.schema().name() == "aten::addmm" ? 1 : 0;
  const Tensor& a = arguments[first].toTensor();
  const Tensor& b = arguments[first + 1].toTensor();
  if (a.element_size() != 2 || a.dtype() != b.dtype() || arguments[first + 2].toScalarType() != at::kFloat)
    fail(op.schema().name() + " with out_dtype takes 16-bit matrices to float32");
  const Tensor product = a.to(at::kFloat).matmul(b.to(at::kFloat));
  const Tensor result = first == 1 ? product.add(arguments[0].toTensor()) : product;
  stack.emplace_back(arguments.back().isTensor() ? arguments.back().toTensor().copy_(result) : result);
}

void run_any_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string name = op.operator_name().name.substr(std::strlen("aten::"));
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  const Arguments arguments = torch::jit::last(*stack, formals.size());
  refuse_what_cuda_lacks(name, arguments);
  if (name == "bmm" && settings.bmm_takes_gil) take_gil();
  const bool waits = makes_host_wait(name, arguments);
  const std::optional<at::MemoryFormat> format = forced_format(name, arguments);
  Call call(name);
  for (size_t i = 0; i < formals.size(); ++i) {
    IValue& argument = torch::jit::peek(*stack, i, formals.size());
    argument = call.open(argument, formals[i].alias_info() != nullptr && formals[i].alias_info()->isWrite());
  }
  // The CPU's kernel would count a negative id from the end.
  if (name == "embedding_renorm_" && arguments[1].toTensor().lt(0).any().item<bool>())
    fail("device-side assert in " + name);
  try {
    is_wide_matmul(op) ? multiply_wide(op, *stack) : op.callBoxed(stack);
  } catch (const c10::Error& error) {
    if (has(error.msg(), "out of") || name == "_assert_async") fail("device-side assert in " + name);
    throw;
  }
  if (waits) host_waits(timeline.now(call.stream()), name);
  call.resize_written();
  const size_t count = op.schema().returns().size();
  for (size_t r = 0; r < count; ++r) {
    IValue& result = torch::jit::peek(*stack, r, count);
    result = call.close(result, format);
  }
  call.count();
}

}  // namespace

void install_other_ops(torch::Library& ops) {
  ops.impl("copy_", copy);
  ops.impl("_local_scalar_dense", item);
  ops.impl("histc", histc);
  ops.impl("histc.out", histc_out);
  ops.impl("as_strided", at::native::as_strided_tensorimpl);
  ops.impl("view", at::native::view);
  ops.impl("_reshape_alias", at::native::_reshape_alias);
  ops.impl("unfold", at::native::unfold);
  ops.impl("view_as_real", at::native::view_as_real);
  ops.impl("view_as_complex", at::native::view_as_complex);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    const std::string full = c10::toString(name);
    if (!op || !full.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    const bool is_one_call = full.starts_with("aten::convolution") || full == "aten::embedding";
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || is_one_call || is_wide_matmul(*op))
      ops.impl(full.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_any_op>());
  }
}

}  // namespace mock
