// What processes settle before they run a graph together, and how they read each other's shards.
//
// They must be about to run the same ops on the same data. They need not hold the same tensors: each computes
// what any of them holds, and keeps its shards of a tensor for as long as any of them does. One process can
// therefore read a whole tensor by itself, without the others' Python taking part.
#pragma once

#include <unordered_map>

#include "device/launch/flush.h"
#include "runtime/runtime.h"

namespace plait {

class Agreement {
 public:
  // It starts a thread that answers the peers' requests for shards, and so is never destroyed.
  Agreement(Peers& peers, Runtime& runtime);
  ~Agreement() = delete;

  // Every process calls this with its own flush, which may come back with more outputs. Throws in all of them if
  // they differ, naming the ranks and the line.
  // Afterwards they also count the same inputs as donated, so that with equal `settings` all compile one program.
  void agree(std::unique_ptr<Flush>& flush, Trace& trace, const Lazy* target, uint64_t settings);
  // After that, takes back the donation of the inputs that another process still holds.
  void restrict_donation(std::vector<Input>& inputs) const;
  // After the launch, with its inputs and outputs.
  void keep(const std::vector<LazyPtr>& values);

  // The shard of a device in another process. The buffer has been part of a launch.
  at::Tensor fetch(const Buffer& buffer, int64_t device);

 private:
  struct Kept {
    std::weak_ptr<Lazy> value;
    BufferPtr buffer;
  };

  Key summary(const Flush& flush, uint64_t settings) const;
  std::string explain_difference(const Flush& flush, bool same_ops);
  void check_replicas(const Flush& flush);
  void serve();

  Peers& peers_;
  Runtime& runtime_;
  // The split values that some process held at the last agreement, in the same order in each.
  std::vector<Kept> kept_;

  std::mutex mutex_;
  std::condition_variable numbered_;
  std::unordered_map<int64_t, std::weak_ptr<Buffer>> buffers_;
  int64_t last_number_ = 0;
};

}  // namespace plait
