// What PyTorch asks of a device besides its kernels.
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "install.h"
#include "tensors.h"

namespace mock {
namespace {

using at::Tensor;
using c10::Device;
using c10::Stream;

constexpr int64_t kCapacity = int64_t{80} << 30;

Device gpu_at(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }
Stream stream_with(StreamId id) { return Stream(Stream::UNSAFE, gpu_at(gpu_of(id)), id); }

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    Allocation* allocation = mock::allocate(static_cast<int64_t>(bytes), this_thread.stream());
    return {std::bit_cast<void*>(allocation->address), allocation, &release, gpu_at(allocation->gpu)};
  }
  void copy_data(void* /*target*/, const void* /*source*/, size_t /*count*/) const override { fail("copy_data"); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& data, Stream stream) override {
    timeline.record_stream(allocation_of(data).usage, stream.id());
  }
  void resetAccumulatedStats(c10::DeviceIndex /*gpu*/) override {}
  void resetPeakStats(c10::DeviceIndex gpu) override { reset_peak(gpu); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex gpu) override {
    const MemoryUse use = memory_use(gpu);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = use.current;
    stats.allocated_bytes[0].peak = use.peak;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex gpu) override {
    return {kCapacity - memory_use(gpu).current, kCapacity};
  }
};
Allocator& allocator = *new Allocator;

struct PinnedAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = allocate_pinned(static_cast<int64_t>(bytes));
    return {memory, memory, &release_pinned, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t count) const override {
    default_copy_data(target, source, count);
  }
  bool record_event(void* /*memory*/, void* /*context*/, Stream /*stream*/) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kGpus; }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  Device getDevice() const override { return gpu_at(this_thread.gpu); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  // PyTorch tells CUDA only of a change, so a new thread on GPU 0 has no context.
  void uncheckedSetDevice(Device device) const noexcept override {
    if (std::exchange(this_thread.gpu, index_of(device)) != index_of(device)) this_thread.has_context = true;
  }
  Stream getStream(Device device) const override { return stream_with(stream_on(device)); }
  Stream getDefaultStream(Device device) const override { return stream_with(index_of(device)); }
  Stream getNewStream(Device device, int /*priority*/) const override {
    return stream_with(new_stream(index_of(device)));
  }
  Stream exchangeStream(Stream stream) const override {
    return stream_with(std::exchange(this_thread.streams.at(stream.device_index()), stream.id()));
  }
  void* getStreamNativeHandle(const Stream stream) const override { return handle_of(stream.id()); }
  void record(void** event, const Stream& stream, c10::DeviceIndex /*gpu*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Clock;
    *static_cast<Clock*>(*event) = timeline.now(stream.id());
  }
  void destroyEvent(void* event, c10::DeviceIndex /*gpu*/) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    timeline.stream_waits(stream.id(), *static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override { return timeline.is_done(*static_cast<Clock*>(event)); }
  bool queryStream(const Stream& stream) const override { return timeline.is_done(timeline.now(stream.id())); }
  void synchronizeEvent(void* event) const override { host_waits(*static_cast<Clock*>(event), "event"); }
  void synchronizeStream(const Stream& stream) const override { host_waits(timeline.now(stream.id()), "stream"); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    allocator.recordStream(data, stream);
  }
};

// A Philox stream, as CUDA's generator is.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(Device gpu) : GeneratorImpl(gpu, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override {
    seed_ = seed;
    offset_ = 0;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    offset_ = offset;
  }
  uint64_t get_offset() const override { return offset_; }
  uint64_t current_seed() const override { return seed_; }
  uint64_t seed() override { fail("the generator has no fresh seeds"); }
  void set_state(const c10::TensorImpl& /*state*/) override { fail("the generator has no set_state"); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { fail("the generator has no get_state"); }

 private:
  GeneratorImpl* clone_impl() const override { fail("the generator has no clone"); }

  uint64_t seed_ = c10::default_rng_seed_val;
  uint64_t offset_ = 0;
};

struct Hooks final : at::CUDAHooksInterface {
  const at::Generator& getDefaultGenerator(c10::DeviceIndex gpu) const override {
    static const auto& generators = *new std::array<at::Generator, kGpus>{at::make_generator<Generator>(gpu_at(0)),
                                                                          at::make_generator<Generator>(gpu_at(1))};
    return generators.at(index_of(gpu_at(gpu)));
  }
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

}  // namespace

void install_device(torch::Library& ops) {
  c10::impl::registerDeviceGuard(c10::kCUDA, new Guard);
  c10::SetAllocator(c10::kCUDA, &allocator);
  at::setHostAllocator(c10::kCUDA, new PinnedAllocator);
  // PyTorch has already made the hooks that it keeps for ever, so these take their place in memory.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  ops.impl("empty.memory_format", empty);
  ops.impl("empty_strided", empty_strided);
}

}  // namespace mock
