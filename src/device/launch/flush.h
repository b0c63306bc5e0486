// A part of the trace, taken off to be run.
#pragma once

#include <unordered_set>

#include "device/record/trace.h"
#include "runtime/execution.h"

namespace plait {

class Flush final : public Execution::Undo {
 public:
  // An op is shared if it depends on a tensor that is per-device or split, or on one that automatic sharding
  // may split. The others each process can run alone.
  enum class Extent : uint8_t { all, shared };
  using Fingerprints = std::unordered_set<uint64_t>;
  static constexpr uint64_t kNoLast = UINT64_MAX;

  // With a `target`, takes only its ancestors, and leaves the rest pending. Without, computes the values that are
  // still held and empties the trace, except that a shared flush leaves the ops that lead to no shared one.
  // `also` are values that other processes hold. The ops after the serial `last` are left too.
  Flush(Trace& trace, const Lazy* target, Extent extent = Extent::all, const Fingerprints& also = {},
        uint64_t last = kNoLast);

  // Whether the target, or without one any op on the trace, is shared.
  static bool is_shared(const Trace& trace, const Lazy* target);

  bool empty() const { return running_.empty(); }
  // Equal keys mean equal graphs.
  const Key& key() const { return key_; }
  Graph graph() const;
  const std::vector<const Entry*>& running() const { return running_; }

  // The place among those of the first op in which data meets a weight, or else 0.
  int start_of_step() const;

  const std::vector<LazyPtr>& input_values() const { return inputs_; }
  const std::vector<LazyPtr>& outputs() const { return outputs_; }
  std::vector<LazyPtr> inputs_and_outputs() const;
  bool outlives(const Lazy& value) const { return value.holders > 0 || (value.stamp == stamp_ && value.kept); }

  bool reads(const Lazy& value) const { return value.stamp == stamp_ && value.id >= 0; }

  // By input: whether nothing needs it afterwards.
  const std::vector<bool>& donated() const { return donated_; }
  // Another process still needs that input.
  void withhold(size_t input) { donated_[input] = false; }
  std::vector<Input> inputs() const;
  std::vector<c10::IValue> scalars() const;
  // From now on the outputs are on the devices.
  // Without `uploads`, those stay on the host.
  void hand_over(const std::vector<BufferPtr>& buffers, bool uploads);
  // Reverses `hand_over`, and gives back all that was taken.
  Trace take_back();

 private:
  // Resets the value's scratch space if this flush has not seen it yet.
  Lazy& visit(const LazyPtr& value) const;
  void select(Trace& trace, const Lazy* target, Extent extent, const Fingerprints& also, uint64_t last);
  void number_values(const Fingerprints& also);

  uint64_t stamp_;
  Trace taken_;
  std::vector<const Entry*> running_;
  std::vector<LazyPtr> inputs_;
  std::vector<bool> donated_;
  std::vector<LazyPtr> outputs_;
  // What each output had on the host.
  std::vector<at::Tensor> snapshots_;
  Key key_;
};

}  // namespace plait
