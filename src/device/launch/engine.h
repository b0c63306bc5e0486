// The one owner of the device's state: the trace, the caches and the runtime.
//
// One mutex guards it. Whoever holds that must never need Python's GIL, since a thread that has the GIL may be
// waiting for the mutex. That rules out Meta kernels, and copying a user's tensor handle, which can touch its
// Python object.
#pragma once

#include <mutex>

#include "device/launch/agreement.h"
#include "device/launch/program_cache.h"
#include "device/record/dry_run.h"
#include "device/record/view_plan.h"
#include "runtime/runtime.h"

namespace plait {

struct Report : Metrics {
  int64_t compiles = 0;
};

class Engine {
 public:
  // Once a process.
  // `peers` is null if it is the only one.
  static void start(std::unique_ptr<Backend> backend, int64_t devices, Peers* peers);
  static bool started();
  static Engine& get();

  const Topology& topology() const { return runtime_.topology(); }
  Peers* peers() const { return peers_; }
  Runtime& runtime() { return runtime_; }

  // These take the mutex, and raise the error of an op that this thread called and that has failed. They wait for
  // the devices without it, and `check_signals` can end that. Launches all that is pending for the tensors that are
  // alive.
  void sync();
  // Waits for what has been launched.
  void wait();
  // At the end of the process. It also raises other threads' errors, but stops the devices at once after an
  // interrupt.
  void finish(bool was_interrupted);
  // Waits until the tensor's storage is on the host or computed.
  void materialize(const at::Tensor& tensor);
  // The one bool in the tensor's storage, if that needs no device. See host_integers.h.
  std::optional<bool> decide_on_host(const at::Tensor& tensor);
  // The serial of the last op, and for each failure that has stopped this thread, the serial at which it did.
  std::pair<uint64_t, std::vector<uint64_t>> progress();
  Report report();
  void reset_report();

  // From now on, the runs go into `profile`, which may be null. Waits for those before, and gives their profile.
  std::shared_ptr<Profile> exchange_profile(std::shared_ptr<Profile> profile);
  void choose_shardings(AutoSharding options);
  // For a device, and for what it offloads.
  void limit_memory(int64_t device_bytes, int64_t host_bytes);
  // For a value whose buffer no launch has made.
  void count_resident(const LazyPtr& value);
  // See `Graph::rounds_partials`.
  void round_partials(bool rounds);
  // See compiler/spmd/separate.h.
  void separate_processes();
  // See `Graph::process_axes`. It needs no mutex.
  Axes process_axes() const { return separates_ ? topology().process_axes() : Axes{}; }
  // If they are separate: launches what is pending, and waits until every process is about to call a collective
  // too.
  void meet_at_collective(const std::string& op);

  // Between these, a sync compiles and runs nothing, and only what depends on no parameter can be read.
  void begin_dry_run();
  void enter_module(std::string name);
  std::vector<PlannedProgram> end_dry_run();

  // To be called before an op is recorded. Flushes a trace that has grown too long, and a step that was never
  // synced when the next one starts to use the new weights.
  void flush_if_due(c10::ArrayRef<c10::IValue> arguments);
  SignaturePtr find_signature(const Key& key);
  void count_on_host(const std::string& op, bool gathers);

  // While it lives, this thread's ops go to another trace, and whatever would run them throws.
  class Diversion {
   public:
    explicit Diversion(Trace& trace) : outer_(std::exchange(diverted_, &trace)) {}
    ~Diversion() { diverted_ = outer_; }
    Diversion(const Diversion&) = delete;
    Diversion& operator=(const Diversion&) = delete;

   private:
    Trace* outer_;
  };

  // Says which line of the user's code is running on this thread.
  Location (*locate)() = [] { return Location::unknown; };
  // Runs a wait that may have been called with Python's GIL, which PyTorch's kernels on a GPU may need.
  void (*without_gil)(c10::function_ref<void()>) = [](c10::function_ref<void()> wait) { wait(); };
  // Throws if the user has pressed Ctrl-C.
  void (*check_signals)() = [] {};
  // Called before an error from a Meta kernel or a user's function is passed over. Ctrl-C must not be.
  bool (*dismiss)(const std::exception&) = [](const std::exception& /*error*/) { return true; };

 private:
  friend class Recorder;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  Engine(std::unique_ptr<Backend> backend, int64_t devices, Peers* peers);

  std::vector<std::pair<at::Tensor, at::Tensor>> parameters_with_gradients();
  void free_for_training(const at::Tensor& tensor);
  // An interrupt stops the steps that can still be undone. Their ops are then pending again.
  Runtime::Poll poll();
  // Takes the mutex, and then does `raise_if_failed`.
  std::unique_lock<std::mutex> lock_and_raise();
  // These need the mutex.
  Trace& current_trace() { return diverted_ != nullptr ? *diverted_ : trace_; }
  bool runs_only_ancestors(const Lazy& value, const Cell& cell);
  void launch(const Lazy* target);
  void launch(const Lazy* target, Flush::Extent extent);
  // Undoes a step that has failed, and raises its error if it is this thread's.
  void raise_if_failed();
  void undo_failed_steps();
  // Fails the entry with that serial, and keeps the error for the threads that it stops.
  void fail_from(uint64_t serial, const std::exception_ptr& error, std::map<Author, uint64_t> stopped = {});
  void raise_own_error();
  [[noreturn]] void raise(std::exception_ptr error);

  std::mutex mutex_;
  Peers* peers_;
  Runtime runtime_;
  Agreement* agreement_ = nullptr;
  ProgramCache programs_;
  Residents residents_{runtime_};
  SignatureCache signatures_;
  ViewPlanner views_{signatures_};
  Trace trace_;
  static inline thread_local Trace* diverted_ = nullptr;
  uint64_t serial_ = 0;
  // Counts the full flushes.
  std::atomic<uint64_t> epoch_{1};
  // Since the last of them.
  int64_t partial_flushes_ = 0;
  int64_t lone_flushes_ = 0;
  int64_t uploaded_bytes_ = 0;
  size_t captured_ops_ = 0;
  bool uses_parameters_ = false;
  std::atomic<bool> too_long_{false};
  // The annotated parameters.
  std::vector<std::pair<WeakTensor, c10::weak_intrusive_ptr<Cell>>> parameters_;
  // The errors that have yet to be raised, by the thread that they belong to.
  std::map<Author, std::exception_ptr> errors_;
  std::map<Author, std::vector<uint64_t>> stops_;
  // The last execution that had been launched at the last interrupt.
  std::atomic<uint64_t> interrupted_at_{0};
  Counts on_host_;
  std::shared_ptr<Profile> profile_;
  std::atomic<bool> chooses_shardings_{false};
  std::atomic<bool> separates_{false};
  std::unique_ptr<DryRun> dry_run_;
  // What a dry run's reads must not change.
  Report before_dry_run_;
};

}  // namespace plait
