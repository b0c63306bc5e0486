#pragma once

namespace plait {

int usable_cores();
// The threads that ATen's kernels use when this thread calls them. at::set_num_threads would set it for all.
void use_threads(int count);

// Whether this process was forked from one in which plait had started. Its threads are then gone, and its locks
// may be held for ever.
bool in_forked_child();
void watch_for_forks();

// While it lives, the threads that this thread starts get Linux's batch policy: on waking, they preempt nobody.
// Gloo's event loop spins while another thread holds a connection's lock, so preempting that thread costs a whole
// time slice.
class PoliteThreads {
 public:
  PoliteThreads();
  ~PoliteThreads();
  PoliteThreads(const PoliteThreads&) = delete;
  PoliteThreads& operator=(const PoliteThreads&) = delete;

 private:
  bool changed_;
};

bool is_main_thread();

}  // namespace plait
