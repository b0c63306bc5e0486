// The devices of this process: one worker thread each, which runs executions in the order of their launch.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/execution.h"

namespace plait {

struct Metrics {
  int64_t executions = 0;
  Counts counts;
  // The largest of any device.
  int64_t peak_bytes = 0;
};

class Runtime {
 public:
  // `peers` is null if this is the only process.
  Runtime(std::unique_ptr<Backend> backend, int64_t devices, Peers* peers = nullptr);
  ~Runtime();
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  const Topology& topology() const { return reach_.topology; }
  Backend& backend() { return *backend_; }
  // Before the first launch.
  void use_links(GpuLinks& links) { reach_.links = &links; }
  GpuLinks* links() const { return reach_.links; }

  // A `shared` execution is one that every process is about to launch.
  std::unique_ptr<Execution> prepare(std::shared_ptr<const Executable> executable, std::vector<Input> inputs,
                                     std::vector<c10::IValue> scalars, bool shared = false);
  // Waits first if too many are still running, so that the host cannot run far ahead.
  void launch(std::unique_ptr<Execution> execution);
  // Executions are numbered from 1, as in `Buffer::execution`.
  uint64_t last_launched();
  bool has_finished(uint64_t execution);
  // Whether the next launch would go ahead at once, and with several processes, whether all that came before it has
  // committed. After a failure, whether the queue has drained.
  bool is_ready();

  // A wait calls `poll` now and then, and ends if that throws.
  using Poll = std::function<void()>;
  void wait_for(uint64_t execution, const Poll& poll = nullptr);
  void wait_for_all(const Poll& poll = nullptr) { wait_for(last_launched(), poll); }
  void wait_until_ready(const Poll& poll = nullptr);

  // Stops what can still be undone, or with `forced` all that is running. It then counts as failed, with no error.
  void cancel(bool forced);
  bool has_failed();

  // If an execution has failed, gives it and those launched after it, none of which has changed anything.
  // Until then, all that is launched is dropped.
  std::vector<std::unique_ptr<Execution>> take_failed();

  Metrics metrics();
  void reset_metrics();
  // Leaves the peak as it is.
  void set_counts(const Metrics& counts);

 private:
  struct Launched {
    std::unique_ptr<Execution> execution;
    int64_t devices_running;
    bool succeeded = true;
    // The ends of what the devices have queued.
    std::vector<Mark> queued{};
  };

  void work(int64_t device, int threads);
  // Waits for queued work in the workers' stead, so that those go straight on to the next execution.
  void watch();
  void wait_until(c10::function_ref<bool()> condition, const Poll& poll);
  // These need the mutex.
  bool is_ready_now() const;
  void note_failed(uint64_t number);
  void retire_finished();

  std::unique_ptr<Backend> backend_;
  Reach reach_;

  std::mutex mutex_;
  std::condition_variable launched_;
  std::condition_variable queued_;
  std::condition_variable finished_;
  // Executions are numbered from 1; the queue holds those after `finished_count_`.
  std::deque<Launched> queue_;
  uint64_t finished_count_ = 0;
  std::vector<std::unique_ptr<Execution>> failed_;
  // Executions after this one are dropped; 0 while nothing has failed.
  uint64_t first_failure_ = 0;
  bool stopping_ = false;
  Metrics metrics_;
  std::vector<std::thread> workers_;
};

}  // namespace plait
