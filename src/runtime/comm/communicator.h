// How the devices of one execution get pieces of each other's shards.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

#include "runtime/comm/exchange_plan.h"
#include "runtime/comm/peers.h"
#include "runtime/stream.h"
#include "runtime/strides.h"

namespace plait {

// One device's part in one collective.
struct Exchange {
  // Among the program's, and among those between processes.
  int index;
  int remote_index;
  const ExchangePlan& plan;
  int64_t device;
  Stream& stream;

  const ExchangePlan::Role& role() const { return plan.roles[device]; }
};

// Every device calls `start`, and later `begin`, `part` and `done`, for each collective, in one order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Hands the source over to those that it reaches, and goes on without waiting for them.
  virtual void start(const Exchange& exchange, const at::Tensor& source, const Mark& made) = 0;
  // These are called within a transfer (see Stream). A peer's pieces are asked for in the order of the role's.
  virtual void begin(const Exchange& /*exchange*/) {}
  virtual Window part(const Exchange& exchange, int64_t peer, const Piece& piece, c10::IntArrayRef sizes,
                      std::list<at::Tensor>& arrived) = 0;
  // After the transfer.
  virtual void done(const Exchange& /*exchange*/) {}
};

// Thrown in a device that waits for others after one of them has failed.
struct Aborted : std::exception {};

// Where the devices of one process wait for each other.
class Rendezvous {
 public:
  // With `spin`, a wait polls for a moment before it sleeps, which pays only if each device has a core. `peers` may
  // be null.
  Rendezvous(int64_t devices, bool spin, Peers* peers) : devices_(devices), spin_(spin), peers_(peers) {}

  void wait_until(c10::function_ref<bool()> condition);
  // After anything that a condition may depend on has changed.
  void wake();
  // Returns once every device has called it, which each does once, and the last has run `decide`.
  void barrier(const std::function<void()>& decide);
  // Wakes every device that waits for another, now or later.
  void abort();

 private:
  int64_t devices_;
  bool spin_;
  Peers* peers_;
  std::atomic<int64_t> arrived_{0};
  std::atomic<bool> decided_{false};
  std::atomic<bool> aborted_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
};

// The devices of a process read each other's buffers. Their references keep those alive, and keep the owner from
// writing to them in place.
std::unique_ptr<Communicator> shared_memory(int exchange_count, const Topology& topology, Rendezvous& rendezvous);
// Pieces travel as messages, through the host's memory. Every process gives the execution the same number.
std::unique_ptr<Communicator> messages(const Topology& topology, Peers& peers, int64_t execution);

}  // namespace plait
