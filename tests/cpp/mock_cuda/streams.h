// Each host thread's current GPU and streams.
#pragma once

#include <atomic>
#include <bit>

#include "timeline.h"

namespace mock {

struct HostThread {
  int gpu = 0;
  // Whether the driver has a current context, which is then that of `gpu`.
  bool has_context = false;
  std::array<StreamId, kGpus> streams{0, 1};

  StreamId stream() const { return streams.at(gpu); }
};

inline thread_local HostThread this_thread;

inline int gpu_of(StreamId stream) { return static_cast<int>(stream % kGpus); }

inline StreamId new_stream(int gpu) {
  static std::atomic<StreamId> count{0};
  return ++count * kGpus + gpu;
}

// The driver's name for a stream. Null is the current GPU's default stream.
inline void* handle_of(StreamId stream) { return stream < kGpus ? nullptr : std::bit_cast<void*>(stream); }
inline StreamId stream_of(void* handle) {
  return handle == nullptr ? this_thread.gpu : std::bit_cast<StreamId>(handle);
}

inline void host_waits(const Clock& event, const std::string& reason) {
  journal.add_wait(reason);
  timeline.host_waits(event);
}

}  // namespace mock
