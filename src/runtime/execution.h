// One run of an executable, by all devices.
#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "runtime/buffer.h"
#include "runtime/comm/transport.h"
#include "runtime/executable.h"
#include "runtime/profile.h"

namespace plait {

struct Input {
  // One of the two: on the devices, or on the host for each device to take its shard from.
  BufferPtr buffer;
  at::Tensor host;
  // Nothing else needs the buffer, so its memory may be reused after the commit point.
  bool donated = false;
};

struct Failure {
  // What the kernel threw, with the user's line added.
  std::exception_ptr error;
  // The recorded op (see `Node::origin`), or -1 if the inputs could not be placed.
  int origin = -1;
};

class Execution {
 public:
  // What the launcher needs to undo the execution. It is let go at the commit point, after which that cannot be
  // done.
  struct Undo {
    virtual ~Undo() = default;
  };

  Execution(std::shared_ptr<const Executable> executable, std::vector<Input> inputs,
            std::vector<c10::IValue> scalars, const Reach& reach);

  // Does or queues this device's part, or after `abort` none of it. Sets `done` to the end of what it has queued.
  // These return whether that went through, and never throw.
  bool run(int64_t device, const Backend& backend, Stream& stream, Mark& done);
  bool wait_for(const Mark& done);
  void abort();
  // From any thread: the devices stop before their next kernel, with no failure. Unless it is `forced`, that
  // happens only if it can be undone. Gives whether it does.
  bool cancel(bool forced);
  bool has_committed() const { return state_ == State::committed; }

  const Executable& executable() const { return *executable_; }
  const Reach& reach() const { return transport_.reach(); }
  // One for each output of the program.
  const std::vector<BufferPtr>& outputs() const { return outputs_; }

  // These are for the launcher, before the launch and after every device has finished.
  std::unique_ptr<Undo> undo;
  // By recorded op. A program is shared by the graphs that differ only in where they were recorded.
  std::vector<Location> locations;
  // May be null.
  std::shared_ptr<Profile> profile;
  // The earliest that any device met.
  std::optional<Failure> failure;

 private:
  enum class State : uint8_t { open, committed, cancelled };

  // One device's state.
  struct Run {
    int64_t device;
    const Backend& backend;
    Stream& stream;
    std::vector<at::Tensor> values;
    int origin = -1;
    bool has_committed = false;
    // A kernel has failed. The device goes on with zeros, so that other processes are not left waiting.
    bool idle = false;
    at::Tensor nothing{};
    // By node: those that are under way.
    std::map<int, Transfer> transfers{};
    std::vector<ProfileEvent> events{};
    // These put back what it has overwritten in donated inputs, the newest last.
    std::vector<std::function<void()>> undo_log{};
  };

  bool attempt(const int& origin, c10::function_ref<void()> work);
  void run_instructions(Run& run);
  void start(int n, Run& run);
  void start_transfer(int n, Run& run);
  at::Tensor finish_transfer(int n, Run& run);
  void compute(int n, Run& run);
  void run_node(int n, Run& run);
  // The input whose memory the tensor has, if nothing else can see a write to it.
  const at::Tensor* donated_shard(const at::Tensor& tensor, int64_t device) const;
  void run_kernel(const PreparedNode& prepared, Frame& frame, Run& run) const;
  void profile_node(int n, Run& run);
  Exchange exchange_at(int n, const Run& run) const;
  const PreparedNode::Local& local_of(int n, const Run& run) const;
  Location line_of(int origin) const;
  const at::Tensor& source_of(const Node& exchange, Run& run) const;
  void commit(Run& run);
  void agree_on_failure(Peers& peers);
  // Takes the exception that is being handled.
  void note_failure(int origin);

  std::shared_ptr<const Executable> executable_;
  std::vector<Input> inputs_;
  std::vector<c10::IValue> scalars_;
  std::vector<BufferPtr> outputs_;
  Instruction::Kind commit_;
  std::atomic<State> state_{State::open};
  std::atomic<bool> stops_{false};
  Transport transport_;
  std::mutex failure_mutex_;
};

}  // namespace plait
