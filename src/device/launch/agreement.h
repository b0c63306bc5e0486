// What processes settle before they run a graph together, and how they read each other's shards.
//
// They must be about to run the same ops on the same data. They need not hold the same tensors: each computes
// what any of them holds, and keeps its shards of a tensor for as long as any of them does. One process can
// therefore read a whole tensor by itself, without the others' Python taking part.
#pragma once

#include <unordered_map>

#include "device/launch/program_cache.h"
#include "runtime/runtime.h"

namespace plait {

// The op, its operands and its line.
std::string describe(const Entry& entry);

class Agreement {
 public:
  // It starts a thread that answers the peers' requests for shards, and so is never destroyed.
  Agreement(Peers& peers, Runtime& runtime);
  ~Agreement() = delete;

  // Every process calls this with its own flush, which may come back with more outputs. Throws in all of them if
  // they differ, naming the ranks and the line.
  // Afterwards they also count the same inputs as donated, and have the tightest of their `limits`, so that with
  // equal `settings` all compile one program.
  void agree(std::unique_ptr<Flush>& flush, Trace& trace, const Lazy* target, uint64_t settings,
             MemoryLimits& limits);
  // The same for processes that each have data of their own. They must agree only on their programs' common parts.
  // If one has no room for its program, all refuse theirs.
  Program agree_on_common_part(std::unique_ptr<Flush>& flush, Trace& trace, const Lazy* target,
                               ProgramCache& programs, const MemoryLimits& limits);
  // For those, before a collective of the user's. Throws in all of them if one is about to run a step instead.
  void meet_at_collective(const std::string& op, Location line);
  // After an agreement, takes back the donation of the inputs that another process still holds.
  void restrict_donation(std::vector<Input>& inputs) const;
  // After the launch, with its inputs and outputs.
  void keep(const std::vector<LazyPtr>& values, const Trace& trace);

  // The shard of a device in another process. The buffer has been part of a launch.
  at::Tensor fetch(const Buffer& buffer, int64_t device);

 private:
  struct Kept {
    std::weak_ptr<Lazy> value;
    BufferPtr buffer;
  };

  // A summary is these, and then bits that say whether the process still needs each kept value and each input.
  enum Field : uint8_t { kOps, kData, kSettings, kDeviceLimit, kHostLimit, kIdle, kRefuses, kBits };

  static constexpr Tag kAgreement{Channel::agreement};
  static constexpr const char* kActivity = "waiting to start a step. Every process must run the same steps";

  static bool all_agree(const std::vector<Key>& summaries, Field field);
  static bool any_has_bit(const std::vector<Key>& summaries, size_t bit);
  static size_t first_difference(const std::vector<Key>& lists);
  static void check_settings(const std::vector<Key>& summaries);

  Key summary(const Flush& flush, std::array<uint64_t, kBits> fields, size_t inputs) const;
  std::vector<Key> share(const Key& own, int patience = 1);
  // "ranks 0, 2: this" and "rank 1: that", a line each.
  std::string by_rank(const std::string& own);
  // Takes the flush again, with the outputs of every process.
  void hold_the_same(std::unique_ptr<Flush>& flush, Trace& trace, const Lazy* target,
                     uint64_t last = Flush::kNoLast);
  void forget_unheld(const std::vector<Key>& summaries);
  [[noreturn]] void refuse_meeting(const std::string& doing);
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
