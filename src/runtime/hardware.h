// Where this process's devices are, and their memory.
#pragma once

#include "runtime/cpu/memory_pool.h"
#include "runtime/streams.h"

namespace plait {

// Those that this build of PyTorch can use here.
int64_t visible_gpus();

// Of the fullest device. Devices that share a GPU are counted together.
struct MemoryUse {
  int64_t in_use = 0;
  int64_t peak = 0;
};

class Hardware {
 public:
  // One place a device: all the CPU, or all GPUs, which may repeat.
  explicit Hardware(const std::vector<c10::Device>& places);

  bool on_gpus() const { return pools_.empty(); }
  // These take the device's number within the process.
  Streams& streams(int64_t local) { return streams_[local]; }
  // Makes this thread the one that runs the device's kernels.
  void adopt_this_thread(int64_t local);
  // Null on GPUs, where PyTorch's allocator caches memory.
  MemoryPool* pool(int64_t local) { return on_gpus() ? nullptr : pools_[local]; }

  MemoryUse memory_use() const;
  // Free and total bytes.
  std::pair<size_t, size_t> capacity() const;
  void reset_peak();
  // Returns unused memory to the system.
  void trim();

 private:
  int host_threads_;
  std::vector<Streams> streams_;
  std::vector<MemoryPool*> pools_;
};

}  // namespace plait
