#pragma once

#include <ranges>

#include "compiler/target.h"

namespace plait {

// Which devices are whose. Every process has equally many, with consecutive ids.
struct Topology {
  int64_t local_count = 1;
  int64_t process = 0;
  int64_t process_count = 1;
  const Platform* platform = &kCpu;

  int64_t device_count() const { return local_count * process_count; }
  int64_t first_device() const { return local_count * process; }
  int64_t process_of(int64_t device) const { return device / local_count; }
  bool is_local(int64_t device) const { return process_of(device) == process; }
  auto local_devices() const { return std::views::iota(first_device(), first_device() + local_count); }
  Axes process_axes() const { return joined({{local_count, process_count}}); }
  Target target() const { return Target(*platform, local_count, process_count); }
};

}  // namespace plait
