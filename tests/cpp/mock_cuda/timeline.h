// Who has used each allocation on which stream, and which streams have waited for which.
//
// The mock runs all work at once, and checks with vector clocks that a GPU, which would not, gives the same result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>

#include "journal.h"

namespace mock {

constexpr int kGpus = 2;

// The remainder by kGpus is the stream's GPU, and a GPU's default stream has the GPU's number.
using StreamId = int64_t;

// By stream, the last piece of its work that is known to come earlier.
using Clock = std::map<StreamId, int64_t>;

struct Usage {
  StreamId owner;
  Clock writes{};
  Clock reads{};
  // The streams that the allocator will wait for before it reuses the memory.
  std::set<StreamId> recorded{};
};

class Timeline {
 public:
  Clock now(StreamId stream) {
    const std::scoped_lock lock(mutex_);
    return streams_[stream];
  }

  void stream_waits(StreamId stream, const Clock& event) {
    const std::scoped_lock lock(mutex_);
    join(streams_[stream], event);
  }

  void host_waits(const Clock& event) {
    const std::scoped_lock lock(mutex_);
    join(done_, event);
  }

  // Nothing is ever done until the host has waited for it.
  bool is_done(const Clock& event) {
    const std::scoped_lock lock(mutex_);
    return covers(done_, event);
  }

  void use(Usage& usage, StreamId stream, bool writes, const std::string& op) {
    const std::scoped_lock lock(mutex_);
    Clock& clock = streams_[stream];
    join(clock, done_);
    if (!covers(clock, usage.writes)) fail(op + " does not wait for a write on another stream");
    if (writes && !covers(clock, usage.reads)) fail(op + " overwrites what another stream is reading");
    (writes ? usage.writes : usage.reads)[stream] = ++clock[stream];
  }

  void record_stream(Usage& usage, StreamId stream) {
    const std::scoped_lock lock(mutex_);
    usage.recorded.insert(stream);
  }

  // The owner's stream may reuse the memory at once.
  void free(Usage& usage) {
    const std::scoped_lock lock(mutex_);
    join(usage.reads, usage.writes);
    join(streams_[usage.owner], done_);
    // The allocator holds the memory back until each recorded stream has got this far, with all that it waited for.
    Clock safe = streams_[usage.owner];
    for (const StreamId stream : usage.recorded) {
      usage.reads.erase(stream);
      join(safe, streams_[stream]);
    }
    if (!covers(safe, usage.reads)) fail("memory is freed while another stream is using it");
  }

 private:
  static void join(Clock& clock, const Clock& other) {
    for (const auto& [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
  }

  static bool covers(const Clock& clock, const Clock& other) {
    return std::ranges::all_of(other, [&](const auto& entry) {
      return entry.second <= (clock.contains(entry.first) ? clock.at(entry.first) : 0);
    });
  }

  std::mutex mutex_;
  std::map<StreamId, Clock> streams_;
  Clock done_;
};

inline Timeline& timeline = *new Timeline;

}  // namespace mock
