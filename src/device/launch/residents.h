// The tensors that stay in memory between programs, and where they lie.
#pragma once

#include "compiler/memory/plan.h"
#include "device/launch/flush.h"
#include "runtime/runtime.h"

namespace plait {

// All of it needs the engine's mutex.
class Residents {
 public:
  explicit Residents(Runtime& runtime) : runtime_(runtime) {}

  void limit(int64_t device_bytes, int64_t host_bytes) { limits_ = {device_bytes, host_bytes}; }
  // For a value that has just got its buffer.
  void add(const LazyPtr& value);

  // What the others leave for the flush. It counts the values that the user's code holds, and not the memory in
  // use, which depends on how far the devices have got.
  MemoryLimits limits_for(const Flush& flush);
  // Moves the flush's inputs to where its program expects them. A step leaves the state where it found it, so that
  // happens only when the plan changes. It then waits for the devices.
  void arrange_for(const Flush& flush, const Graph& program, bool offloads_idle);

 private:
  struct Resident {
    std::weak_ptr<Lazy> value;
    // A step that is undone takes its buffers back, and a later one gives others.
    std::weak_ptr<Buffer> buffer;
    int64_t bytes;
  };

  void for_each_idle(const Flush& flush, c10::function_ref<void(Buffer&, int64_t)> visit);
  void move(Buffer& buffer, bool to_host);

  Runtime& runtime_;
  MemoryLimits limits_;
  std::vector<Resident> residents_;
};

}  // namespace plait
