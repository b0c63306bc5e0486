// Starting the runtime, and asking about it. Every call that needs the runtime starts it with the defaults.
#pragma once

#include <optional>

#include "device/engine.h"

namespace plait {

// The most devices in one process. Each is a thread.
inline constexpr int64_t kMaxLocalDevices = 1024;

// The default count is PLAIT_DEVICES, or else 1. Returns whether this call started the runtime; a later one may
// only repeat the count.
bool start_runtime(std::optional<int64_t> devices = std::nullopt);

int64_t device_count();
void sync(bool wait = false);

}  // namespace plait
