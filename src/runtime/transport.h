// How the devices of one execution reach each other: they read each other's buffers.
//
// A device offers its source shard and goes on without waiting for its readers. Their references keep the buffer
// alive, and keep its owner from writing to it in place.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "runtime/exchange_plan.h"

namespace plait {

// Thrown in a device that waits for others after one of them has failed.
struct Aborted : std::exception {};

class Transport {
 public:
  // With `spin`, a wait polls for a moment before it sleeps, which pays only if each device has a core.
  Transport(int exchange_count, int64_t device_count, bool spin);

  // Gives the device's target shard. Every device calls this for each exchange, in one order.
  at::Tensor exchange(int index, const ExchangePlan& plan, int64_t device, const at::Tensor& source,
                      const Shape& target_shape);
  // Returns once every device has called it, which each does once. Tells the last one so.
  bool barrier();
  // Wakes every device that waits, now or later.
  void abort();

 private:
  struct Offer {
    at::Tensor shard;
    std::atomic<int> readers{0};
    std::atomic<bool> ready{false};
  };

  template <typename Condition>
  void wait_until(Condition condition);
  void wake();

  int64_t device_count_;
  bool spin_;
  std::vector<Offer> offers_;
  std::atomic<int64_t> arrived_{0};
  std::atomic<bool> aborted_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace plait
