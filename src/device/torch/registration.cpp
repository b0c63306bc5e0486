#include "device/torch/registration.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/engine.h>

#include "compiler/ops/op_info.h"
#include "device/record/recorder.h"
#include "device/torch/generator.h"
#include "device/torch/op_traits.h"
#include "device/torch/ops/ops.h"
#include "device/torch/record_op.h"

namespace plait {
namespace {

c10::Device the_device() { return {c10::kPrivateUse1, 0}; }

Backend& backend() { return Engine::get().runtime().backend(); }

void finish_all_work() {
  Engine::get().without_gil([] {
    Engine::get().sync();
    Engine::get().wait();
  });
}

// There is one stream, so an event orders nothing.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return the_device(); }
  c10::Device getDevice() const override { return the_device(); }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  c10::Stream getStream(c10::Device /*device*/) const override {
    return c10::Stream(c10::Stream::DEFAULT, the_device());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return getStream(stream.device()); }

  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return finish_all_work(), true; }
  bool queryStream(const c10::Stream& /*stream*/) const override { return finish_all_work(), true; }
  void synchronizeEvent(void* /*event*/) const override { finish_all_work(); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { finish_all_work(); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { finish_all_work(); }
};

// Its statistics are those of the fullest device.
class CellAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override { return allocate_cell(bytes); }

  void copy_data(void* /*target*/, const void* /*source*/, size_t /*count*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "plait: the device has no memory to copy by address. Use clone().");
  }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}

  void emptyCache(c10::MempoolId_t /*pool*/) override { backend().trim(); }

  void resetPeakStats(c10::DeviceIndex /*index*/) override { backend().reset_peak(); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    Engine::get().without_gil([] { Engine::get().wait(); });
    c10::CachingDeviceAllocator::DeviceStats stats;
    const MemoryUse use = backend().memory_use();
    stats.allocated_bytes[0].current = use.in_use;
    stats.allocated_bytes[0].peak = use.peak;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*index*/) override { return backend().capacity(); }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override { return new_generator(); }
  // An upload is copied at the call, so pinning its source would gain nothing.
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetDefaultCPUAllocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    Recorder().resize(storage, bytes);
  }
};

// Autograd makes its device threads at the first backward of the process, which may have been before we existed.
struct AutogradEngine : torch::autograd::Engine {
  static void start_missing_threads() {
    torch::autograd::Engine& engine = get_default_engine();
    engine.initialize_device_threads_pool();
    if ((engine.*&AutogradEngine::device_ready_queues_).empty()) (engine.*&AutogradEngine::start_device_threads)();
  }
};

// A composite kernel would win over the fallback, and take apart an op that has a CPU kernel or a rule.
bool must_register_by_name(const c10::OperatorHandle& op) {
  const auto has = [&](c10::DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  const bool is_explicit = has(c10::DispatchKey::CompositeExplicitAutograd) ||
                           has(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
  if (has(c10::DispatchKey::CPU)) return is_explicit || has(c10::DispatchKey::CompositeImplicitAutograd);
  return is_explicit && !op.schema().is_mutable() && op_info(op_family(op.operator_name().name)).rule;
}

// Registrations last as long as their library does.
torch::Library& library(const char* name_space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, "plait has no sparse, nested or quantized tensors. ", full_name(op),
      " needs one. Use dense tensors (for nn.Embedding, sparse=False), or stay on the CPU.");
}

void register_ops() {
  const auto general = [] { return torch::CppFunction::makeFromBoxedFunction<&record_op>(); };
  library("_", c10::DispatchKey::PrivateUse1).fallback(general());
  for (const auto key : {c10::DispatchKey::SparsePrivateUse1, c10::DispatchKey::SparseCsrPrivateUse1,
                         c10::DispatchKey::NestedTensorPrivateUse1, c10::DispatchKey::QuantizedPrivateUse1}) {
    library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
  }
  OpRegistry registry(library("aten", c10::DispatchKey::PrivateUse1));
  for (const auto add : {add_storage_ops, add_content_ops, add_random_ops, add_composite_ops, add_attention_ops})
    add(registry);
  OpRegistry for_autograd(library("aten", c10::DispatchKey::AutogradPrivateUse1));
  for (const auto add : {add_recurrent_ops, add_embedding_bag_ops}) {
    add(registry);
    add(for_autograd);
  }
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || registry.has(full_name(*op))) continue;
    if (must_register_by_name(*op)) registry.add(full_name(*op).substr(6), general());
  }
  library("_", c10::DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  add_autocast_ops(library("aten", c10::DispatchKey::AutocastPrivateUse1));
  add_collectives(library("c10d", c10::DispatchKey::BackendSelect));
}

}  // namespace

void register_device() {
  c10::register_privateuse1_backend("plait");
  c10::impl::registerDeviceGuard(c10::kPrivateUse1, new Guard);
  c10::SetAllocator(c10::kPrivateUse1, new CellAllocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  default_generator();
  register_ops();
  AutogradEngine::start_missing_threads();
}

}  // namespace plait
