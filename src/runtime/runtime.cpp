#include "runtime/runtime.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>
#include <c10/util/thread_name.h>

#include <algorithm>

#include "base/message.h"
#include "runtime/threads.h"

namespace plait {
namespace {

// One runs while the next waits, so that the devices never idle and the host is at most two steps ahead.
constexpr size_t kMaxQueued = 2;

}  // namespace

Runtime::Runtime(std::unique_ptr<Backend> backend, int64_t devices, Peers* peers)
    : backend_(std::move(backend)),
      reach_{{devices, peers != nullptr ? peers->rank() : 0, peers != nullptr ? peers->count() : 1,
              &backend_->platform()},
             peers == nullptr && devices <= usable_cores(),
             peers} {
  if (peers != nullptr) peers->receive_into(backend_->pool_for_arrivals());
  const int threads = std::max(1, at::get_num_threads() / static_cast<int>(devices));
  for (const int64_t device : topology().local_devices())
    workers_.emplace_back([=, this] { work(device, threads); });
  if (backend_->platform().is_asynchronous) workers_.emplace_back([this] { watch(); });
}

Runtime::~Runtime() {
  wait_for_all();
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  launched_.notify_all();
  queued_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

std::unique_ptr<Execution> Runtime::prepare(std::shared_ptr<const Executable> executable, std::vector<Input> inputs,
                                            std::vector<c10::IValue> scalars, bool shared) {
  reach_.number += shared ? 1 : 0;
  const Reach reach = shared ? reach_ : Reach{reach_.topology, reach_.spin};
  return std::make_unique<Execution>(std::move(executable), std::move(inputs), std::move(scalars), reach);
}

void Runtime::launch(std::unique_ptr<Execution> execution) {
  std::unique_lock lock(mutex_);
  finished_.wait(lock, [&] { return queue_.size() < kMaxQueued; });
  for (const BufferPtr& output : execution->outputs()) output->execution = finished_count_ + queue_.size() + 1;
  if (first_failure_ != 0) execution->abort();
  if (const Reach& reach = execution->reach(); reach.links != nullptr) reach.links->note_launch(reach.number);
  queue_.push_back({std::move(execution), topology().local_count});
  lock.unlock();
  launched_.notify_all();
}

uint64_t Runtime::last_launched() {
  const std::scoped_lock lock(mutex_);
  return finished_count_ + queue_.size();
}

bool Runtime::has_finished(uint64_t execution) {
  const std::scoped_lock lock(mutex_);
  return finished_count_ >= execution;
}

bool Runtime::has_failed() {
  const std::scoped_lock lock(mutex_);
  return first_failure_ != 0;
}

bool Runtime::is_ready() {
  const std::scoped_lock lock(mutex_);
  return is_ready_now();
}

bool Runtime::is_ready_now() const {
  if (first_failure_ != 0) return queue_.empty();
  const auto has_committed = [](const Launched& launched) { return launched.execution->has_committed(); };
  return queue_.size() < kMaxQueued && (reach_.peers == nullptr || std::ranges::all_of(queue_, has_committed));
}

void Runtime::wait_until(c10::function_ref<bool()> condition, const Poll& poll) {
  using std::chrono::milliseconds;
  // A commit wakes nobody, but a step that is long enough for that to matter is far longer than the first of these.
  const milliseconds period{reach_.peers != nullptr ? 2 : 50};
  std::unique_lock lock(mutex_);
  for (int64_t round = 1; !finished_.wait_for(lock, period, condition); ++round) {
    if (!poll || round * period % milliseconds(50) != milliseconds(0)) continue;
    lock.unlock();
    poll();
    lock.lock();
  }
}

void Runtime::wait_for(uint64_t execution, const Poll& poll) {
  wait_until([&] { return finished_count_ >= execution; }, poll);
}

void Runtime::wait_until_ready(const Poll& poll) {
  wait_until([&] { return is_ready_now(); }, poll);
}

void Runtime::cancel(bool forced) {
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < queue_.size(); ++i) {
    if (queue_[i].execution->cancel(forced)) note_failed(finished_count_ + i + 1);
  }
}

std::vector<std::unique_ptr<Execution>> Runtime::take_failed() {
  std::unique_lock lock(mutex_);
  if (first_failure_ == 0) return {};
  finished_.wait(lock, [&] { return queue_.empty(); });
  first_failure_ = 0;
  return std::exchange(failed_, {});
}

void Runtime::work(int64_t device, int threads) {
  c10::setThreadName(concat("plait device ", device));
  use_threads(threads);
  Stream& stream = backend_->stream(device - topology().first_device());
  stream.adopt_this_thread();
  const c10::NoGradGuard no_grad;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;

  std::unique_lock lock(mutex_);
  for (uint64_t number = 1;; ++number) {
    launched_.wait(lock, [&] { return stopping_ || finished_count_ + queue_.size() >= number; });
    if (stopping_) return;
    Launched& launched = queue_[number - finished_count_ - 1];
    const bool dropped = first_failure_ != 0 && number > first_failure_;
    lock.unlock();
    Mark done;
    const bool succeeded = !dropped && launched.execution->run(device, *backend_, stream, done);
    lock.lock();

    if (!succeeded && !dropped) note_failed(number);
    launched.succeeded &= succeeded;
    if (done) launched.queued.push_back(std::move(done));
    if (--launched.devices_running == 0) retire_finished();
  }
}

void Runtime::watch() {
  c10::setThreadName("plait streams");
  std::unique_lock lock(mutex_);
  while (true) {
    queued_.wait(lock, [&] { return stopping_ || (!queue_.empty() && queue_.front().devices_running == 0); });
    if (stopping_) return;
    Launched& oldest = queue_.front();
    lock.unlock();
    bool succeeded = true;
    for (const Mark& done : oldest.queued) succeeded &= oldest.execution->wait_for(done);
    for (int64_t local = 0; succeeded && local < topology().local_count; ++local)
      backend_->stream(local).release_finished();
    lock.lock();
    if (!succeeded) note_failed(finished_count_ + 1);
    oldest.succeeded &= succeeded;
    oldest.queued.clear();
    retire_finished();
  }
}

void Runtime::note_failed(uint64_t number) {
  if (first_failure_ == 0 || number < first_failure_) first_failure_ = number;
  // Other devices may have gone on, and be waiting for this one there.
  for (size_t i = number - finished_count_; i < queue_.size(); ++i) queue_[i].execution->abort();
}

void Runtime::retire_finished() {
  for (; !queue_.empty() && queue_.front().devices_running == 0; queue_.pop_front()) {
    Launched& launched = queue_.front();
    if (!launched.queued.empty()) return queued_.notify_one();
    if (const Reach& reach = launched.execution->reach(); reach.links != nullptr)
      reach.links->note_finish(reach.number);
    ++finished_count_;
    if (launched.succeeded && (first_failure_ == 0 || finished_count_ < first_failure_)) {
      launched.execution->executable().has_run = true;
      ++metrics_.executions;
      metrics_.counts.add(launched.execution->executable().counts);
    } else {
      failed_.push_back(std::move(launched.execution));
    }
    finished_.notify_all();
  }
}

Metrics Runtime::metrics() {
  const std::scoped_lock lock(mutex_);
  Metrics now = metrics_;
  now.peak_bytes = backend_->memory_use().peak;
  return now;
}

void Runtime::set_counts(const Metrics& counts) {
  const std::scoped_lock lock(mutex_);
  metrics_ = counts;
}

void Runtime::reset_metrics() {
  const std::scoped_lock lock(mutex_);
  metrics_ = {};
  backend_->reset_peak();
}

}  // namespace plait
