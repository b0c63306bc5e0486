// A part of the tape, taken off to be run.
#pragma once

#include "device/tape.h"
#include "runtime/execution.h"

namespace plait {

class Cut final : public Execution::Undo {
 public:
  // With a `target`, takes only its ancestors, and leaves the rest pending. Without, empties the tape, and computes
  // the values that are still held.
  Cut(Tape& tape, const Lazy* target);

  bool empty() const { return running_.empty(); }
  // Equal keys mean equal graphs.
  const Key& key() const { return key_; }
  Graph graph() const;
  const std::vector<const Entry*>& running() const { return running_; }

  std::vector<Input> inputs() const;
  std::vector<c10::IValue> scalars() const;
  // From now on the outputs are on the devices.
  void hand_over(const std::vector<BufferPtr>& buffers);
  // Reverses `hand_over`, and gives back all that was taken.
  Tape take_back();

 private:
  // Resets the value's scratch space if this cut has not seen it yet.
  Lazy& visit(const LazyPtr& value) const;
  void select(Tape& tape, const Lazy* target);
  void number_values();
  bool outlives_the_cut(const Lazy& value) const { return value.holders > 0 || value.kept; }

  uint64_t stamp_;
  Tape taken_;
  std::vector<const Entry*> running_;
  std::vector<LazyPtr> inputs_;
  std::vector<LazyPtr> outputs_;
  // What each output had on the host.
  std::vector<at::Tensor> snapshots_;
  Key key_;
};

}  // namespace plait
