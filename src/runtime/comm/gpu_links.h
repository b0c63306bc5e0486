// Exchanges between the GPUs of different processes, over a c10d backend such as NCCL.
//
// Each exchange is one all-to-all of bytes among all the devices, most of whose parts are empty. That one call
// serves every subgroup and every uneven split, and all devices make the calls in the program's order, as NCCL
// demands. NCCL itself would wait for a dead peer, so a thread watches the peers, and aborts it if the job breaks.
#pragma once

#include "runtime/comm/communicator.h"

namespace plait {

// It is never destroyed.
class GpuLinks {
 public:
  // One backend for each local device, whose ranks are the devices' ids.
  GpuLinks(std::vector<c10::intrusive_ptr<c10d::Backend>> backends, Peers& peers);
  ~GpuLinks() = delete;

  // For one execution.
  std::unique_ptr<Communicator> communicator(int exchange_count, const Topology& topology,
                                             Rendezvous& rendezvous) const;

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
