// What the mock tells a test: its launches, the host's waits, and faults.
#pragma once

#include <pthread.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <vector>

namespace mock {

// Not an exception, since plait would catch it and go on.
[[noreturn]] inline void fail(const std::string& message) {
  std::fprintf(stderr, "mock CUDA: %s\n", message.c_str());
  std::abort();
}

struct Launch {
  std::string name;
  // Of an ATen kernel's tensors: "contiguous", "channels_last" or "strided".
  std::vector<const char*> layouts{};
};

// The reason, and the name of the thread.
using Wait = std::pair<std::string, std::string>;

class Journal {
 public:
  void add(Launch launch) {
    const std::scoped_lock lock(mutex_);
    launches_.push_back(std::move(launch));
  }

  void add_wait(const std::string& reason) {
    std::array<char, 16> thread{};
    pthread_getname_np(pthread_self(), thread.data(), thread.size());
    const std::scoped_lock lock(mutex_);
    waits_.emplace_back(reason, thread.data());
  }

  std::vector<Launch> launches() {
    const std::scoped_lock lock(mutex_);
    return launches_;
  }

  std::vector<Wait> waits() {
    const std::scoped_lock lock(mutex_);
    return waits_;
  }

  void reset() {
    const std::scoped_lock lock(mutex_);
    launches_.clear();
    waits_.clear();
  }

 private:
  std::mutex mutex_;
  std::vector<Launch> launches_;
  std::vector<Wait> waits_;
};

inline Journal& journal = *new Journal;

}  // namespace mock
