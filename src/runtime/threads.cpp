#include "runtime/threads.h"

#include <ATen/Parallel.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>

extern "C" {
void omp_set_num_threads(int count) noexcept;
// PyTorch has this where it uses MKL.
[[gnu::weak]] int MKL_Set_Num_Threads_Local(int count);
}

namespace plait {

namespace {

std::atomic<bool> forked{false};

bool set_policy(int policy) {
  const sched_param parameters{};
  return sched_setscheduler(0, policy, &parameters) == 0;
}

}  // namespace

PoliteThreads::PoliteThreads() : changed_(sched_getscheduler(0) == SCHED_OTHER && set_policy(SCHED_BATCH)) {}

PoliteThreads::~PoliteThreads() {
  if (changed_) set_policy(SCHED_OTHER);
}

bool in_forked_child() { return forked.load(std::memory_order_relaxed); }

void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

void use_threads(int count) {
  // ATen sets a thread's count on first use, which would undo ours. It does so once in its own library, and once in
  // each that inlines `parallel_for`.
  at::get_num_threads();
  at::internal::lazy_init_num_threads();
  omp_set_num_threads(count);
  if (MKL_Set_Num_Threads_Local != nullptr) MKL_Set_Num_Threads_Local(count);
}

bool is_main_thread() { return gettid() == getpid(); }

}  // namespace plait
