#include "runtime/runtime.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>
#include <c10/util/thread_name.h>
#include <omp.h>
#include <sched.h>

#include "base/message.h"

// PyTorch has this where it uses MKL.
extern "C" [[gnu::weak]] int MKL_Set_Num_Threads_Local(int count);

namespace plait {
namespace {

// One runs while the next waits, so that the devices never idle and the host is at most two steps ahead.
constexpr size_t kMaxQueued = 2;

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// For this thread alone, which at::set_num_threads is not.
void use_threads(int count) {
  at::get_num_threads();  // ATen sets a thread's count on first use, which would undo ours
  omp_set_num_threads(count);
  if (MKL_Set_Num_Threads_Local != nullptr) MKL_Set_Num_Threads_Local(count);
}

}  // namespace

Runtime::Runtime(int64_t device_count)
    : threads_per_device_(std::max(1, at::get_num_threads() / static_cast<int>(device_count))),
      spin_(device_count <= usable_cores()) {
  for (int64_t device = 0; device < device_count; ++device) pools_.push_back(new MemoryPool);
  for (int64_t device = 0; device < device_count; ++device) workers_.emplace_back([this, device] { work(device); });
}

Runtime::~Runtime() {
  wait_for_all();
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  launched_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

std::unique_ptr<Execution> Runtime::prepare(std::shared_ptr<const Executable> executable, std::vector<Input> inputs,
                                            std::vector<c10::IValue> scalars) const {
  return std::make_unique<Execution>(std::move(executable), std::move(inputs), std::move(scalars), device_count(),
                                     spin_);
}

void Runtime::launch(std::unique_ptr<Execution> execution) {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return queue_.size() < kMaxQueued; });
  for (const BufferPtr& output : execution->outputs()) output->execution = finished_count_ + queue_.size() + 1;
  if (first_failure_ != 0) execution->abort();
  queue_.push_back({std::move(execution), device_count()});
  lock.unlock();
  launched_.notify_all();
}

void Runtime::wait_for(uint64_t execution) {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return finished_count_ >= execution; });
}

void Runtime::wait_for_all() {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return queue_.empty(); });
}

std::vector<std::unique_ptr<Execution>> Runtime::take_failed() {
  std::unique_lock lock(mutex_);
  if (first_failure_ == 0) return {};
  finished_.wait(lock, [&] { return queue_.empty(); });
  first_failure_ = 0;
  return std::exchange(failed_, {});
}

void Runtime::work(int64_t device) {
  c10::setThreadName(concat("plait device ", device));
  use_threads(threads_per_device_);
  allocate_this_threads_tensors_from(*pools_[device]);
  const c10::NoGradGuard no_grad;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;

  std::unique_lock lock(mutex_);
  for (uint64_t number = 1;; ++number) {
    launched_.wait(lock, [&] { return stopping_ || finished_count_ + queue_.size() >= number; });
    if (stopping_) return;
    Launched& launched = queue_[number - finished_count_ - 1];
    const bool dropped = first_failure_ != 0 && number > first_failure_;
    lock.unlock();
    const bool succeeded = !dropped && launched.execution->run(device);
    lock.lock();

    if (!succeeded && !dropped) {
      if (first_failure_ == 0 || number < first_failure_) first_failure_ = number;
      // Other devices may have gone on, and be waiting for this one there.
      for (size_t i = number - finished_count_; i < queue_.size(); ++i) queue_[i].execution->abort();
    }
    launched.succeeded &= succeeded;
    if (--launched.devices_running == 0) retire_oldest();
  }
}

void Runtime::retire_oldest() {
  Launched& launched = queue_.front();
  if (launched.succeeded) {
    launched.execution->executable().has_run = true;
    ++metrics_.executions;
    metrics_.counts.add(launched.execution->executable().counts);
  } else {
    failed_.push_back(std::move(launched.execution));
  }
  queue_.pop_front();
  ++finished_count_;
  finished_.notify_all();
}

Metrics Runtime::metrics() {
  const std::scoped_lock lock(mutex_);
  Metrics now = metrics_;
  for (const MemoryPool* pool : pools_)
    now.peak_bytes = std::max<int64_t>(now.peak_bytes, static_cast<int64_t>(pool->peak_bytes()));
  return now;
}

void Runtime::reset_metrics() {
  const std::scoped_lock lock(mutex_);
  metrics_ = {};
  for (MemoryPool* pool : pools_) pool->reset_peak();
}

}  // namespace plait
