// A Python module that gives a CPU build of PyTorch two "CUDA" devices, to test plait's GPU path without a GPU.
//
// Its kernels are the CPU's. It ends the process where a GPU would go wrong: on a race between streams, a read of
// device memory by the host, tensors of several devices in one op, a bad index, or misaligned attention.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_local_scalar_dense.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "timeline.h"

namespace mock {
namespace {

using at::Tensor;
using c10::Device;
using c10::Stream;

constexpr int kGpus = 2;
Timeline& timeline = *new Timeline;
thread_local c10::DeviceIndex current_gpu = 0;
// A GPU's default stream has the GPU's number.
thread_local std::array<c10::StreamId, kGpus> current_streams{0, 1};

c10::DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current_gpu; }
c10::StreamId stream_on(Device device) { return current_streams.at(index_of(device)); }
Stream stream_with(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, {c10::kCUDA, index_of(device)}, id);
}

struct Allocation {
  std::vector<std::max_align_t> memory;
  c10::DeviceIndex gpu;
  Usage usage;
};

Allocation& allocation_of(const c10::DataPtr& data) { return *static_cast<Allocation*>(data.get_context()); }

struct Allocator final : c10::DeviceAllocator {
  static inline std::array<std::atomic<int64_t>, kGpus> in_use;
  static inline std::array<std::atomic<int64_t>, kGpus> peak;

  static int64_t bytes_of(const Allocation& all) {
    return std::ssize(all.memory) * static_cast<int64_t>(sizeof(std::max_align_t));
  }

  static void release(void* context) {
    const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    timeline.free(allocation->usage);
    in_use.at(allocation->gpu) -= bytes_of(*allocation);
  }

  c10::DataPtr allocate(size_t bytes) override {
    auto* allocation = new Allocation{std::vector<std::max_align_t>(bytes / sizeof(std::max_align_t) + 1),
                                      current_gpu,
                                      {current_streams.at(current_gpu)}};
    peak.at(current_gpu) = std::max<int64_t>(peak.at(current_gpu), in_use.at(current_gpu) += bytes_of(*allocation));
    // No processor maps this address.
    void* address = std::bit_cast<void*>(std::bit_cast<uint64_t>(allocation) << 8 | uint64_t{1} << 62);
    return {address, allocation, &release, {c10::kCUDA, current_gpu}};
  }

  void copy_data(void* /*target*/, const void* /*source*/, size_t /*count*/) const override { fail("copy_data"); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& data, Stream stream) override {
    timeline.record_stream(allocation_of(data).usage, stream.id());
  }
  void resetAccumulatedStats(c10::DeviceIndex /*gpu*/) override {}
  void resetPeakStats(c10::DeviceIndex gpu) override { peak.at(gpu) = in_use.at(gpu).load(); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex gpu) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = in_use.at(gpu);
    stats.allocated_bytes[0].peak = peak.at(gpu);
    return stats;
  }
};
Allocator& allocator = *new Allocator;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kGpus; }
  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, std::exchange(current_gpu, device.index())};
  }
  Device getDevice() const override { return {c10::kCUDA, current_gpu}; }
  void setDevice(Device device) const override { current_gpu = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_gpu = device.index(); }
  Stream getStream(Device device) const override { return stream_with(device, stream_on(device)); }
  Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> next{kGpus};
    return stream_with(device, next++);
  }
  Stream exchangeStream(Stream stream) const override {
    return stream_with(stream.device(), std::exchange(current_streams.at(stream.device_index()), stream.id()));
  }
  void record(void** event, const Stream& stream, c10::DeviceIndex /*gpu*/,
              c10::EventFlag /*flag*/) const override {
    *event = new Clock(timeline.now(stream.id()));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*gpu*/) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    timeline.stream_waits(stream.id(), *static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override { return timeline.is_done(*static_cast<Clock*>(event)); }
  void synchronizeEvent(void* event) const override { timeline.host_waits(*static_cast<Clock*>(event)); }
  void synchronizeStream(const Stream& stream) const override { timeline.host_waits(timeline.now(stream.id())); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    allocator.recordStream(data, stream);
  }
};

// The tensor's memory as a CPU tensor, for work on a stream.
Tensor opened(const Tensor& tensor, c10::StreamId stream, bool writes, const std::string& op) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  Allocation& allocation = allocation_of(tensor.storage().data_ptr());
  timeline.use(allocation.usage, stream, writes, op);
  char* start = reinterpret_cast<char*>(allocation.memory.data()) + tensor.storage_offset() * tensor.element_size();
  return at::from_blob(start, tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

Tensor read(const Tensor& tensor, const std::string& op) {
  return tensor.defined() ? opened(tensor, stream_on(tensor.device()), false, op) : tensor;
}

Tensor on_gpu(const Tensor& result, Device gpu) {
  if (!result.defined()) return result;
  const Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
  Tensor copy = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(gpu));
  opened(copy, stream_on(gpu), true, "a result").copy_(dense);
  return copy;
}

// As PyTorch does it: on the source's stream, after and before the target's, and blocking if the host takes part.
Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  const c10::StreamId stream = stream_on((source.is_cuda() ? source : target).device());
  const bool is_peer = source.is_cuda() && target.is_cuda() && source.device() != target.device();
  const Tensor from = opened(source, stream, false, "copy_");
  if (is_peer) timeline.stream_waits(stream, timeline.now(stream_on(target.device())));
  opened(target, stream, true, "copy_").copy_(from);
  if (is_peer) timeline.stream_waits(stream_on(target.device()), timeline.now(stream));
  if ((source.is_cpu() || target.is_cpu()) && !non_blocking) timeline.host_waits(timeline.now(stream));
  return target;
}

void run_any_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.operator_name().name;
  if (name.find("_for_cpu") != std::string::npos) fail(name + " has no CUDA kernel");
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  std::optional<Device> gpu;
  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t i = 0; i < formals.size(); ++i) {
    const bool writes = formals[i].alias_info() != nullptr && formals[i].alias_info()->isWrite();
    const auto open = [&](const c10::IValue& value) -> c10::IValue {
      if (!value.isTensor() || !value.toTensor().defined()) return value;
      const Tensor& tensor = value.toTensor();
      if (tensor.is_cpu() && tensor.dim() == 0 && !writes) return value;
      if (!tensor.is_cuda() || gpu.value_or(tensor.device()) != tensor.device())
        fail(name + " has tensors of several devices");
      gpu = tensor.device();
      Tensor here = opened(tensor, stream_on(tensor.device()), writes, name);
      if (here.numel() == 0) here = here.new_empty(here.sizes());  // it may be resized
      return writes ? written.emplace_back(tensor, here).second : here;
    };
    c10::IValue& argument = torch::jit::peek(*stack, i, formals.size());
    if (!argument.isList()) {
      argument = open(argument);
      continue;
    }
    c10::impl::GenericList items(argument.toList().elementType());
    for (const c10::IValue& item : argument.toListRef()) items.push_back(open(item));
    argument = items;
  }
  try {
    op.callBoxed(stack);
  } catch (const c10::Error& error) {
    if (error.msg().find("out of") != std::string::npos) fail("device-side assert in " + name);
    throw;
  }
  for (const auto& [tensor, here] : written) {
    if (tensor.sizes() != here.sizes())
      tensor.unsafeGetTensorImpl()->shallow_copy_from(on_gpu(here, tensor.device()).getIntrusivePtr());
  }
  for (size_t r = 0; r < op.schema().returns().size(); ++r) {
    c10::IValue& result = torch::jit::peek(*stack, r, op.schema().returns().size());
    if (!result.isTensor()) continue;
    const auto own =
        std::ranges::find_if(written, [&](const auto& pair) { return pair.second.is_same(result.toTensor()); });
    result = own != written.end() ? own->first : on_gpu(result.toTensor(), gpu.value_or(c10::kCUDA));
  }
}

// The layout that both of CUDA's attention kernels need.
Tensor heads(const Tensor& tensor) {
  if (!tensor.transpose(1, 2).is_contiguous() || tensor.size(3) % 8 != 0 || tensor.storage_offset() % 8 != 0)
    fail("attention is misaligned");
  return read(tensor, "attention");
}

std::optional<Tensor> bias(const Tensor& tensor, const Tensor& query, const Tensor& key) {
  if (query.size(1) != key.size(1)) fail("efficient attention needs as many key heads as query heads");
  if (!tensor.defined()) return std::nullopt;
  if (!tensor.sizes().equals({query.size(0), query.size(1), query.size(2), key.size(2)}) ||
      tensor.stride(2) % 16 != 0)
    fail("the bias is misaligned");
  return read(tensor, "attention");
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient(const Tensor& q, const Tensor& k, const Tensor& v,
                                                     const std::optional<Tensor>& mask, bool /*with_sums*/,
                                                     double dropout, bool causal, std::optional<double> scale) {
  const auto [out, sums] = at::_scaled_dot_product_flash_attention_for_cpu(
      heads(q), heads(k), heads(v), dropout, causal, bias(mask.value_or(Tensor()), q, k), scale);
  const Tensor padded = sums.new_zeros({q.size(0), q.size(1), (q.size(2) + 31) / 32 * 32});
  padded.narrow(2, 0, q.size(2)).copy_(sums);
  return {on_gpu(out, q.device()), on_gpu(padded, q.device()), {}, {}};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_backward(const Tensor& gradient, const Tensor& q,
                                                              const Tensor& k, const Tensor& v, const Tensor& mask,
                                                              const Tensor& out, const Tensor& sums,
                                                              const Tensor& /*seed*/, const Tensor& /*offset*/,
                                                              double dropout, std::array<bool, 4> /*wanted*/,
                                                              bool causal, std::optional<double> scale) {
  if (!sums.is_contiguous() || sums.size(2) % 32 != 0) fail("logsumexp is misaligned");
  const auto [a, b, c] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      heads(gradient), heads(q), heads(k), heads(v), heads(out), read(sums, "attention").narrow(2, 0, q.size(2)),
      dropout, causal, bias(mask, q, k), scale);
  return {on_gpu(a, q.device()), on_gpu(b, q.device()), on_gpu(c, q.device()), {}};
}

// Stands in for NCCL: the exchange runs on a stream of its own, and waiting for it makes only the current stream
// wait.
class Nccl final : public c10d::Backend {
 public:
  explicit Nccl(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  c10::intrusive_ptr<c10d::Work> alltoall_base(Tensor& received, Tensor& sent, std::vector<int64_t>& received_sizes,
                                               std::vector<int64_t>& sent_sizes,
                                               const c10d::AllToAllOptions& options) override {
    timeline.stream_waits(stream_, timeline.now(stream_on(sent.device())));
    Tensor to = opened(received, stream_, true, "all_to_all");
    const Tensor held = to.clone();  // the exchange may outlive an abort
    Tensor staged = held;
    Tensor from = opened(sent, stream_, false, "all_to_all").clone();
    const auto work = gloo_->alltoall_base(staged, from, received_sizes, sent_sizes, options);
    // NCCL does not notice a dead peer.
    while (!aborted_ && (!work->isCompleted() || work->exception()))
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    to.copy_(held);
    return c10::make_intrusive<Done>(timeline.now(stream_));
  }

  void abort() override { aborted_ = true; }

 private:
  struct Done final : c10d::Work {
    explicit Done(Clock at) : clock(std::move(at)) {}
    bool wait(std::chrono::milliseconds /*timeout*/) override {
      timeline.stream_waits(current_streams.at(current_gpu), clock);
      return true;
    }
    Clock clock;
  };

  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::StreamId stream_ = Guard().getNewStream({c10::kCUDA, 0}, 0).id();
  std::atomic<bool> aborted_{false};
};

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
             std::optional<Device> device, std::optional<bool> /*pin*/, std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout> /*layout*/, std::optional<Device> device,
                     std::optional<bool> /*pin*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

void install() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &allocator);
  auto& ops = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  std::set<std::string> own;
  const auto add = [&](const char* name, auto kernel) { ops.impl(own.emplace(name).first->c_str(), kernel); };
  add("empty.memory_format", empty);
  add("empty_strided", empty_strided);
  add("copy_", copy);
  add("_local_scalar_dense", +[](const Tensor& tensor) { return tensor.cpu().item(); });
  add("as_strided", at::native::as_strided_tensorimpl);
  add("view", at::native::view);
  add("_reshape_alias", at::native::_reshape_alias);
  add("unfold", at::native::unfold);
  add("view_as_real", at::native::view_as_real);
  add("view_as_complex", at::native::view_as_complex);
  add("_scaled_dot_product_efficient_attention", efficient);
  add("_scaled_dot_product_efficient_attention_backward", efficient_backward);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    const std::string full = c10::toString(name);
    if (!op || !full.starts_with("aten::") || own.contains(full.substr(6))) continue;
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || full.starts_with("aten::convolution"))
      ops.impl(full.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_any_op>());
  }
}

}  // namespace
}  // namespace mock

PYBIND11_MODULE(mock_cuda, module) {
  mock::install();
  module.def("nccl", [](c10::intrusive_ptr<c10d::Backend> gloo) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<mock::Nccl>(std::move(gloo));
  });
}
