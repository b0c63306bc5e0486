// All that differs between kinds of device. The rest of the runtime never asks which kind it is on.
#pragma once

#include "compiler/target.h"
#include "runtime/kernels/attention.h"

namespace plait {

class MemoryPool;

// Of the fullest device. Devices that share a GPU are counted together.
struct MemoryUse {
  int64_t in_use = 0;
  int64_t peak = 0;

  void add(int64_t used, int64_t most) { *this = {std::max(in_use, used), std::max(peak, most)}; }
};

// The arguments of plait::random.
struct Draw {
  std::string distribution;
  int64_t seed;
  int64_t call;
  c10::Scalar a;
  c10::Scalar b = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const Platform& platform() const = 0;
  // By the device's number within the process.
  virtual Stream& stream(int64_t local) = 0;

  // For any node that needs no other device.
  virtual Kernel kernel_for(const Graph& program, const Node& node) const = 0;
  // Whether the node's kernel copies its operands to the host.
  virtual bool runs_on_host(const Graph& /*program*/, const Node& /*node*/) const { return false; }
  // Of 16-bit matrices, or of batches of them, in float32.
  virtual at::Tensor multiply_wide(const at::Tensor& a, const at::Tensor& b) const = 0;
  // The frame's device's shard of a random value.
  virtual at::Tensor draw(const Frame& frame, const Value& value, const Draw& draw) const = 0;
  // These give nothing where there is no fused kernel. See attention.h.
  virtual std::optional<std::array<at::Tensor, 2>> attend(const Attention& attention) const = 0;
  virtual std::optional<std::array<at::Tensor, 3>> attend_backward(const Attention& attention,
                                                                   const Attention::Outcome& outcome) const = 0;

  virtual MemoryUse memory_use() const = 0;
  // Free and total bytes.
  virtual std::pair<size_t, size_t> capacity() const = 0;
  virtual void reset_peak() = 0;
  // Returns unused memory to the system.
  virtual void trim() = 0;
  // The index of each device's GPU, if it has one.
  virtual Shape gpus() const { return {}; }
  // Where what arrives from other processes should lie. Null for ordinary host memory.
  virtual MemoryPool* pool_for_arrivals() { return nullptr; }
};

// The one place that chooses. `platform` is "cpu", "cuda", or empty for the GPUs if there are any.
class BackendChoice {
 public:
  explicit BackendChoice(const std::string& platform);

  // For each of that many processes on the host.
  int64_t default_device_count(int64_t processes) const { return std::max<int64_t>(gpus_ / processes, 1); }
  // The processes of a host take its GPUs in turn, and go round again if there are more devices than GPUs.
  std::unique_ptr<Backend> make(int64_t devices, int64_t process_on_host = 0) const;

 private:
  int64_t gpus_;
};

}  // namespace plait
