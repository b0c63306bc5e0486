// Starting the runtime, running what is pending, and counting what it did. Every call that needs the runtime starts
// it with the defaults. When the program ends, it waits for the work that is running, and if that fails, its exit
// status is not 0.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

namespace c10d {
class Backend;
}

namespace plait {

// Gives a backend, such as Gloo, that joins all the processes and is plait's alone.
using Connect = std::function<c10::intrusive_ptr<c10d::Backend>(double timeout_seconds)>;

// Starts the runtime with that many devices in this process. The default is PLAIT_DEVICES, or else this process's
// share of the GPUs, or else 1. Returns whether this call started it; a later one may only repeat the count.
// `connect` is needed if WORLD_SIZE is above 1.
bool use_spmd(std::optional<int64_t> devices = std::nullopt, const Connect& connect = nullptr);

// The one PyTorch device that stands for all of plait's.
c10::Device device();

int64_t global_runtime_device_count();
int64_t addressable_runtime_device_count();
int64_t process_index();
int64_t process_count();

// Starts what is pending for all live tensors, and with `wait` also waits for it. Reading needs no `sync`.
void sync(bool wait = false);

// By default, the devices' partial results of a 16-bit op are kept, sent and combined in float32. With `rounds`,
// each is rounded to the op's dtype first, which halves the bytes but makes the answer depend on the mesh.
void round_partials(bool rounds);
// From now on, every step is planned to take at most `device_bytes` of a device's memory, and one that cannot
// throws c10::OutOfMemoryError before it runs. A GPU may offload up to `host_bytes`. Until then there is no limit.
void limit_memory(int64_t device_bytes, int64_t host_bytes);

// torch::manual_seed, and also the device's random numbers, which are the same on every mesh.
void manual_seed(uint64_t seed);

// Counts since the start, or since `reset_metrics`.
struct RuntimeMetrics {
  int64_t compiles = 0;
  int64_t executions = 0;
  // The number of tensors, by kind: all_reduce, all_gather, reduce_scatter, all_to_all, collective_permute.
  std::map<std::string, int64_t> collectives;
  // Each is the largest of any device.
  int64_t bytes_received = 0;
  int64_t peak_bytes = 0;
  // The runs of each op whose split operands were gathered for want of a rule.
  std::map<std::string, int64_t> gathered_ops;
  // The runs of each op whose operands were copied to the host.
  std::map<std::string, int64_t> host_ops;
};

// These wait for the work that is running, and do not start what is pending.
RuntimeMetrics metrics();
void reset_metrics();

}  // namespace plait
