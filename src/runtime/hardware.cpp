#include "runtime/hardware.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include "runtime/threads.h"

namespace plait {
namespace {

c10::DeviceAllocator& gpu_allocator() { return *c10::getDeviceAllocator(c10::kCUDA); }

}  // namespace

int64_t visible_gpus() {
  return c10::impl::hasDeviceGuardImpl(c10::kCUDA) ? c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount() : 0;
}

Hardware::Hardware(const std::vector<c10::Device>& places) : host_threads_(at::get_num_threads()) {
  for (const c10::Device place : places) {
    if (place.is_cpu()) {
      pools_.push_back(&new_memory_pool());
    } else {
      at::empty({1}, place);  // PyTorch sets CUDA up at the first tensor
    }
    streams_.emplace_back(place);
  }
}

void Hardware::adopt_this_thread(int64_t local) {
  use_threads(std::max(1, host_threads_ / static_cast<int>(streams_.size())));
  if (!on_gpus()) allocate_this_threads_tensors_from(*pools_[local]);
  streams_[local].adopt_this_thread();
}

MemoryUse Hardware::memory_use() const {
  MemoryUse most;
  const auto add = [&](auto in_use, auto peak) {
    most = {std::max<int64_t>(most.in_use, in_use), std::max<int64_t>(most.peak, peak)};
  };
  for (const MemoryPool* pool : pools_) add(pool->bytes_in_use(), pool->peak_bytes());
  for (size_t i = 0; on_gpus() && i < streams_.size(); ++i) {
    const auto all = gpu_allocator().getDeviceStats(streams_[i].place().index()).allocated_bytes[0];
    add(all.current, all.peak);
  }
  return most;
}

std::pair<size_t, size_t> Hardware::capacity() const {
  if (on_gpus()) return gpu_allocator().getMemoryInfo(streams_[0].place().index());
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return {page * sysconf(_SC_AVPHYS_PAGES), page * sysconf(_SC_PHYS_PAGES)};
}

void Hardware::reset_peak() {
  for (MemoryPool* pool : pools_) pool->reset_peak();
  for (size_t i = 0; on_gpus() && i < streams_.size(); ++i)
    gpu_allocator().resetPeakStats(streams_[i].place().index());
}

void Hardware::trim() {
  for (MemoryPool* pool : pools_) pool->trim();
  if (on_gpus()) gpu_allocator().emptyCache();
}

}  // namespace plait
