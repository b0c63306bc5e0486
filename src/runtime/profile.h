// When each device ran each node.
#pragma once

#include <algorithm>
#include <chrono>
#include <mutex>
#include <string>
#include <vector>

#include "ir/location.h"

namespace plait {

struct ProfileEvent {
  // The op, or the kind of collective.
  std::string name;
  bool is_collective;
  Location location;
  int64_t device;
  std::chrono::steady_clock::time_point start;
  std::chrono::steady_clock::time_point end;
};

class Profile {
 public:
  // Some hundred megabytes. Later events are only counted.
  static constexpr size_t kMaxEvents = 2'000'000;

  void add(std::vector<ProfileEvent>& more) {
    const std::scoped_lock lock(mutex_);
    if (events.size() + more.size() > kMaxEvents) {
      dropped += std::ssize(more);
    } else {
      std::ranges::move(more, std::back_inserter(events));
    }
  }

  // To be read once no execution is running.
  std::vector<ProfileEvent> events;
  int64_t dropped = 0;

 private:
  std::mutex mutex_;
};

}  // namespace plait
