#pragma once

#include <ranges>

#include "compiler/compile.h"

namespace plait {

// Which devices are whose. Every process has equally many, with consecutive ids.
struct Topology {
  int64_t local_count = 1;
  int64_t process = 0;
  int64_t process_count = 1;
  bool on_gpus = false;

  int64_t device_count() const { return local_count * process_count; }
  int64_t first_device() const { return local_count * process; }
  int64_t process_of(int64_t device) const { return device / local_count; }
  bool is_local(int64_t device) const { return process_of(device) == process; }
  auto local_devices() const { return std::views::iota(first_device(), first_device() + local_count); }
  // A message between processes costs about as much as sending 2 MiB. Within one it costs nothing.
  Target target() const { return {.bucket_bytes = process_count > 1 ? 2 << 20 : 0, .fuses = !on_gpus}; }
  // The digit of a device's id along which devices share their memory.
  Axes shared_memory_axes() const { return joined({{1, on_gpus ? 1 : local_count}}); }
};

}  // namespace plait
