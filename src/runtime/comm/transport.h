// How the devices of one execution reach each other.
//
// A device offers its source shard as early as it can, and goes on without waiting for its readers. Those in its
// process read the buffer itself; their references keep it alive, and keep its owner from writing to it in place.
// Those in other processes are sent their pieces.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <vector>

#include "runtime/comm/gpu_links.h"
#include "runtime/strides.h"

namespace plait {

// Thrown in a device that waits for others after one of them has failed.
struct Aborted : std::exception {};

// What an execution's devices need to know of the job.
struct Reach {
  Topology topology;
  // A wait polls for a moment before it sleeps, which pays only if each device has a core.
  bool spin = false;
  // Null if the execution is this process's alone. Otherwise every process gives it the same number.
  Peers* peers = nullptr;
  int64_t number = 0;
  // Without these, what GPUs send to other processes goes through the host's memory.
  GpuLinks* links = nullptr;
};

class Transport {
 public:
  Transport(int exchange_count, const Reach& reach);

  const Reach& reach() const { return reach_; }

  // Every device calls both for each exchange, in one order. `receive` gives its target shard, if that has a shape.
  void offer(int index, const ExchangePlan& plan, int64_t device, Streams& streams, const at::Tensor& source);
  at::Tensor receive(int index, const ExchangePlan& plan, int64_t device, Streams& streams,
                     const at::Tensor& source, const Shape* target_shape);
  // Returns once every local device has called it, which each does once, and the last has run `decide`.
  void barrier(const std::function<void()>& decide);
  // Wakes every local device that waits for another, now or later.
  void abort();

 private:
  struct Offer {
    at::Tensor shard;
    std::atomic<int> readers{0};
    std::atomic<bool> ready{false};
    Mark made;
    Shipment shipment;
    // On the first local device's: counts the devices that are about to send their shipments, and those that have.
    std::atomic<int64_t> senders{0};
  };

  Offer& offer_of(int index, int64_t device);
  void ship(int index, const ExchangePlan::Role& role, int64_t device, const at::Tensor& source);
  at::Tensor remote_part(int index, int64_t peer, int64_t device, c10::IntArrayRef sizes);
  Window local_part(int index, int64_t peer, const Piece& piece, Streams::Copying& copying);
  template <typename Condition>
  void wait_until(Condition condition);
  void wake();

  Reach reach_;
  std::vector<Offer> offers_;
  std::atomic<int64_t> arrived_{0};
  std::atomic<bool> decided_{false};
  std::atomic<bool> aborted_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace plait
