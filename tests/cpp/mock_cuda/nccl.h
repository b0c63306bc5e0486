#pragma once

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "tensors.h"

namespace mock {

// Stands in for NCCL: the exchange runs on a stream of its own, and waiting for it makes only the current stream
// wait.
class Nccl final : public c10d::Backend {
 public:
  explicit Nccl(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  c10::intrusive_ptr<c10d::Work> alltoall_base(at::Tensor& received, at::Tensor& sent,
                                               std::vector<int64_t>& received_sizes,
                                               std::vector<int64_t>& sent_sizes,
                                               const c10d::AllToAllOptions& options) override {
    journal.add(Launch{"all_to_all"});
    timeline.stream_waits(stream_, timeline.now(stream_on(sent.device())));
    at::Tensor to = opened(received, stream_, true, "all_to_all");
    const at::Tensor held = to.clone();  // the exchange may outlive an abort
    at::Tensor staged = held;
    at::Tensor from = opened(sent, stream_, false, "all_to_all").clone();
    const auto work = gloo_->alltoall_base(staged, from, received_sizes, sent_sizes, options);
    // NCCL does not notice a dead peer.
    while (!aborted_ && (!work->isCompleted() || work->exception()))
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    to.copy_(held);
    return c10::make_intrusive<Done>(timeline.now(stream_));
  }

  void abort() override { aborted_ = true; }

 private:
  struct Done final : c10d::Work {
    explicit Done(Clock at) : clock(std::move(at)) {}
    bool wait(std::chrono::milliseconds /*timeout*/) override {
      timeline.stream_waits(this_thread.stream(), clock);
      return true;
    }
    Clock clock;
  };

  c10::intrusive_ptr<c10d::Backend> gloo_;
  StreamId stream_ = new_stream(0);
  std::atomic<bool> aborted_{false};
};

}  // namespace mock
