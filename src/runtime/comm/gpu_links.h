// Exchanges between the GPUs of different processes, over a c10d backend such as NCCL.
//
// Each exchange is one all-to-all of bytes among all the devices, most of whose parts are empty. That one call
// serves every subgroup and every uneven split, and all devices make the calls in the program's order, as NCCL
// demands. NCCL itself would wait for a dead peer, so a thread watches the peers, and aborts it if the job breaks.
#pragma once

#include "runtime/comm/exchange_plan.h"
#include "runtime/comm/peers.h"
#include "runtime/streams.h"

namespace c10d {
class Work;
}

namespace plait {

// What one device sends and receives in one exchange.
class Shipment {
 public:
  Shipment() = default;
  // Packs the pieces that devices of other processes need, and makes room for theirs.
  Shipment(const ExchangePlan::Role& role, const Topology& topology, const at::Tensor& source);

  explicit operator bool() const { return work_ != nullptr; }
  // Makes the copies wait for it.
  void arrive(Streams::Copying& copying) const;
  // The peer's next piece.
  at::Tensor take(int64_t peer, c10::IntArrayRef sizes);

 private:
  friend class GpuLinks;

  std::shared_ptr<c10d::Work> work_;
  at::Tensor sent_;
  at::Tensor received_;
  // By device: the bytes to and from it, and the element at which its next piece starts.
  Shape sent_bytes_;
  Shape received_bytes_;
  Shape next_;
};

// It is never destroyed.
class GpuLinks {
 public:
  // One backend for each local device, whose ranks are the devices' ids.
  GpuLinks(std::vector<c10::intrusive_ptr<c10d::Backend>> backends, Peers& peers);
  ~GpuLinks() = delete;

  // It leaves after the kernels that this thread has called so far.
  void send(Shipment& shipment, int64_t local) const;

  // Every process calls both for each execution that they share, in the order of their numbers.
  void note_launch(int64_t number);
  void note_finish(int64_t number);
  // Ends whatever is waiting. Nothing can be sent afterwards.
  void close();

 private:
  void watch();

  std::vector<c10d::Backend*> backends_;
  Peers& peers_;
  std::mutex mutex_;
  std::condition_variable launched_;
  std::deque<int64_t> unwatched_;
  std::once_flag closed_;
};

}  // namespace plait
