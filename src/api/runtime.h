// What the Python package and this layer need of the runtime, beyond plait/runtime.h.
#pragma once

#include "device/launch/engine.h"
#include "plait/runtime.h"

namespace plait {

// The most devices in one process. Each is a thread.
inline constexpr int64_t kMaxLocalDevices = 1024;

// What `use_spmd` would take for this process's devices and for the number of processes. They start nothing.
int64_t default_device_count();
int64_t launched_process_count();

// At the end of the process; only the first call does anything. `failure` is empty, or is what the other processes'
// errors will say. After an interrupt, the devices do not finish their work.
void stop_runtime(const std::string& failure, bool was_interrupted = false);

// For a failure that is found while the process ends: an exit status of 0 becomes 1.
void fail_at_exit();

const Topology& topology();
// Those of all the processes that the launcher has started on one host.
int64_t devices_per_host();
// The index of each local device's GPU. Empty on CPUs, and before the start.
Shape local_gpus();
// Lets the GPUs of different processes reach each other directly. Every process calls it straight after the start,
// with a backend such as NCCL for each of its devices, whose rank is the device's id.
void link_gpus(std::vector<c10::intrusive_ptr<c10d::Backend>> backends);

// Every process's text, by rank. Each must call it with the same name.
std::vector<std::string> share_text(const std::string& name, const std::string& text);

}  // namespace plait
