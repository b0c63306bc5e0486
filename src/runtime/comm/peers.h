// Messages between the processes of one job, over a c10d backend's send and recv.
//
// Posting never blocks, and every wait is on a mailbox in this process. A wait therefore ends when its message
// comes, when its peer dies, goes silent or exits, when the time is up, or on Ctrl-C, whatever the backend is
// doing. After any of those but the first, the job is broken: the peers are told, and every later wait throws.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/cache.h"
#include "ir/type.h"

namespace c10d {
class Backend;
}

namespace plait {

class MemoryPool;

enum class Channel : uint8_t {
  heartbeat,
  broken,
  goodbye,
  agreement,
  commit,
  finished,
  exchange,
  fetch,
  fetched,
  named
};

struct Tag {
  Channel channel;
  std::array<int64_t, 4> numbers{};

  auto operator<=>(const Tag&) const = default;
};

struct Patience {
  // For a peer that is alive but does not get to the same point.
  std::chrono::duration<double> stall{600};
  // For a peer from which not even a heartbeat comes.
  std::chrono::duration<double> silence{20};
};

// Throws unless a tensor from that rank is what this process's program expects.
void check_arrival(const at::Tensor& tensor, c10::IntArrayRef sizes, DType dtype, int64_t rank);

// It has two threads for each peer, and is never destroyed.
class Peers {
 public:
  Peers(c10::intrusive_ptr<c10d::Backend> backend, Patience patience);
  ~Peers() = delete;

  int64_t rank() const { return rank_; }
  int64_t count() const { return std::ssize(links_); }

  // Large tensors that arrive from now on take their memory from the pool, if there is one.
  void receive_into(MemoryPool* pool) { pool_ = pool; }

  // The tensor is on the CPU, and is kept, unchanged, until it has been sent. One tag's messages keep their order.
  // One for `later` may wait for others to travel with, until `flush` or the next wait in this process.
  enum class Urgency : uint8_t { now, later };
  void post(int64_t peer, const Tag& tag, at::Tensor tensor, Urgency urgency = Urgency::now);
  void flush();
  // `activity` completes "... while this process was" in an error. `patience` multiplies the limit on a stall.
  at::Tensor take(int64_t peer, const Tag& tag, const char* activity, int patience = 1);
  // From any peer, waiting for ever.
  std::pair<int64_t, at::Tensor> take_fetch_request();

  // Every process's text, by rank.
  std::vector<std::string> share(const Tag& tag, const std::string& text, const char* activity, int patience = 1);
  std::vector<Key> share(const Tag& tag, const Key& key, const char* activity, int patience = 1);

  // Breaks the job. `reason` is what the peers' errors will say.
  void give_up(const std::string& reason);
  void throw_if_broken();
  // Says goodbye, and stays for as long as a peer is running, since that may still read this process's shards.
  void leave();
  // Makes SIGINT end a wait. The handler that is there now still runs.
  static void end_waits_on_interrupt();

 private:
  using Clock = std::chrono::steady_clock;

  struct Message {
    Tag tag;
    at::Tensor tensor;
  };

  struct Link {
    std::deque<Message> outbox;
    std::condition_variable has_mail;
    int64_t waiting_bytes = 0;
    bool sending = false;
    std::map<Tag, std::deque<at::Tensor>> inbox;
    Clock::time_point last_heard = Clock::now();
    bool left = false;
    bool lost = false;
  };

  void send_to(int64_t peer);
  void receive_from(int64_t peer);
  void deliver(int64_t peer, Message message);
  void lose(int64_t peer);
  // These need the mutex.
  void wake_senders();
  void break_job(const std::string& reason);
  static std::optional<at::Tensor> pop(Link& link, const Tag& tag);

  c10d::Backend* backend_;
  Patience patience_;
  int64_t rank_;
  std::atomic<MemoryPool*> pool_{nullptr};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable fetch_arrived_;
  std::vector<Link> links_;
  std::string broken_;
};

}  // namespace plait
