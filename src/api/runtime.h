// Starting the runtime, and asking about it. Every call that needs the runtime starts it with the defaults.
#pragma once

#include <functional>
#include <optional>

#include "device/engine.h"

namespace plait {

// The most devices in one process. Each is a thread.
inline constexpr int64_t kMaxLocalDevices = 1024;

// The default count is PLAIT_DEVICES, or else this process's share of the GPUs, or else 1. Returns whether this
// call started the runtime; a later one may only repeat the count. With several processes, `connect` gives a
// backend that joins them and is plait's alone.
using Connect = std::function<c10::intrusive_ptr<c10d::Backend>(double timeout_seconds)>;
bool start_runtime(std::optional<int64_t> devices = std::nullopt, const Connect& connect = nullptr);
// At the end of the process. `failure` is empty, or is what the other processes' errors will say.
void stop_runtime(const std::string& failure);

const Topology& topology();
// The index of each local device's GPU. Empty on CPUs, and before the start.
Shape local_gpus();
// Lets the GPUs of different processes reach each other directly. Every process calls it straight after the start,
// with a backend such as NCCL for each of its devices, whose rank is the device's id.
void link_gpus(std::vector<c10::intrusive_ptr<c10d::Backend>> backends);

// Every process's text, by rank. Each must call it with the same name.
std::vector<std::string> share_text(const std::string& name, const std::string& text);
int64_t device_count();
void sync(bool wait = false);

}  // namespace plait
