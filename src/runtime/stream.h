// The queue of one device's work. On a CPU, work is done when its call returns, and most of this does nothing.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>

#include "ir/graph.h"

namespace plait {

// A point in a queue. Null if all that came before it is done.
using Mark = std::shared_ptr<const c10::Event>;

// What a plait::check node has found.
struct BadIndex {
  const Node* check;
  int64_t index;
};

// A copy between a device and the host, which is whole once `done` has been reached.
struct Transfer {
  at::Tensor tensor;
  Mark done{};
};

class Stream {
 public:
  explicit Stream(c10::Device place) : place_(place) {}
  virtual ~Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  c10::Device place() const { return place_; }

  // From any thread. The tensor is ready when this returns, and may be the host's own.
  virtual at::Tensor upload_now(const at::Tensor& host) = 0;
  // The same the other way, for a platform that offloads. The result is in pinned memory.
  virtual at::Tensor offload_now(const at::Tensor& tensor) { return tensor; }
  // From any thread: lets go of the tensors whose readers are done.
  virtual void release_finished() {}

  // The rest is for the device's thread. From now on, ATen's kernels on it go to this queue.
  virtual void adopt_this_thread() = 0;
  virtual at::Tensor empty(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) = 0;
  virtual at::Tensor empty(c10::IntArrayRef sizes, c10::ScalarType dtype) = 0;
  // Throws OutOfMemoryError unless the device has room for that many more bytes.
  virtual void check_room(int64_t bytes) = 0;
  // A new tensor with what `fill` writes to one on the host. Only later kernels wait for it.
  virtual at::Tensor upload(c10::IntArrayRef sizes, c10::ScalarType dtype,
                            c10::function_ref<void(const at::Tensor&)> fill) = 0;
  // These copy beside the kernels, after those so far, and keep the strides. `spare` is memory on the host that
  // nothing needs any more, or undefined. The source must live until later kernels have been made to `wait_for` it.
  virtual Transfer offload(const at::Tensor& tensor, const at::Tensor& /*spare*/) { return {tensor}; }
  virtual Transfer reload(const at::Tensor& host) { return {host}; }
  virtual void wait_for(const Mark& /*mark*/) {}
  // After the kernels so far.
  virtual Mark mark() { return nullptr; }
  // After the kernels and the transfers so far.
  virtual Mark finish() { return nullptr; }
  // The first failure among the checks since the last call, for checks that do not throw at once.
  virtual std::optional<BadIndex> verdict() { return std::nullopt; }

  // Between these, ATen's copies go to a queue for transfers, which begins at `after`. With `is_needed`, later
  // kernels wait for them.
  virtual void begin_transfer(const Mark& /*after*/) {}
  virtual void end_transfer(bool /*is_needed*/) {}
  // Comes before a transfer reads a tensor that `owner` has made by `ready`. Until the transfer is done, the owner
  // will neither write to the tensor's memory nor reuse it.
  virtual void borrow(const at::Tensor& /*tensor*/, Stream& /*owner*/, const Mark& /*ready*/) {}
  // Makes later kernels wait for those who have borrowed its tensors, so that it can write to them in place.
  virtual void reclaim() {}

 private:
  c10::Device place_;
};

}  // namespace plait
