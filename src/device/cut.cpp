#include "device/cut.h"

#include <algorithm>

namespace plait {
namespace {

uint64_t next_stamp() {
  static uint64_t last = 0;
  return ++last;
}

Value describe(const Lazy& value, const PlacementPtr& placement) {
  return {*value.type, placement, value.parameter, value.per_device};
}

}  // namespace

Cut::Cut(Tape& tape, const Lazy* target) : stamp_(next_stamp()) {
  select(tape, target);
  number_values();
}

Lazy& Cut::visit(const LazyPtr& value) const {
  if (value->stamp != stamp_) {
    value->stamp = stamp_;
    value->id = -1;
    value->needed = value->kept = false;
  }
  return *value;
}

void Cut::select(Tape& tape, const Lazy* target) {
  const auto wanted = [&](const LazyPtr& value) {
    Lazy& result = visit(value);
    // Another thread may drop a tensor at any time, so this is settled once.
    result.kept |= result.holders > 0;
    return result.needed || (target != nullptr ? &result == target : result.kept);
  };
  std::vector<bool> runs(tape.entries.size());
  for (size_t i = runs.size(); i-- > 0;) {
    const Entry& entry = tape.entries[i];
    // An op with no result is there for its effect, such as an assertion.
    runs[i] = entry.results.empty() ? target == nullptr : std::ranges::count_if(entry.results, wanted) > 0;
    for (const LazyPtr& operand : entry.operands) {
      visit(operand).needed |= runs[i];
      operand->kept |= target != nullptr && !runs[i];
    }
  }
  if (target == nullptr) {
    taken_ = std::exchange(tape, {});
    tape.entries.reserve(runs.size());
    for (size_t i = 0; i < runs.size(); ++i) {
      if (runs[i]) running_.push_back(&taken_.entries[i]);
    }
    return;
  }
  for (const Write& write : tape.writes) visit(write.before.value).kept = true;
  std::vector<Entry> left;
  for (size_t i = 0; i < runs.size(); ++i) (runs[i] ? taken_.entries : left).push_back(std::move(tape.entries[i]));
  tape.entries = std::move(left);
  for (const Entry& entry : taken_.entries) running_.push_back(&entry);
}

void Cut::number_values() {
  ValueId next = 0;
  key_.reserve(running_.size() * 6);
  for (const Entry* entry : running_) {
    key_.push_back(entry->recipe->id);
    for (const LazyPtr& operand : entry->operands) {
      if (operand->id < 0) {
        operand->id = next++;
        inputs_.push_back(operand);
        if (operand->host.defined() && outlives_the_cut(*operand)) outputs_.push_back(operand);
      }
      key_.push_back(operand->id);
    }
    for (const LazyPtr& result : entry->results) {
      result->id = next++;
      if (outlives_the_cut(*result)) outputs_.push_back(result);
    }
  }
  key_.push_back(-1);
  for (const LazyPtr& input : inputs_) {
    const PlacementPtr& placement = input->known_placement();
    key_.push_back((input->parameter ? 1 : 0) + (input->per_device ? 2 : 0) + (placement ? 4 : 0));
    if (placement) append_key(key_, *placement);
  }
  for (const LazyPtr& output : outputs_) key_.push_back(output->id);
}

Graph Cut::graph() const {
  Graph graph;
  int scalar_count = 0;
  for (const Entry* entry : running_) {
    Node node{entry->recipe->call, {}, {}, scalar_count, static_cast<int>(graph.nodes.size()), entry->location};
    scalar_count += static_cast<int>(entry->scalars.size());
    for (const LazyPtr& operand : entry->operands) {
      if (operand->id == std::ssize(graph.values)) graph.add_input(describe(*operand, operand->known_placement()));
      node.operands.push_back(operand->id);
    }
    for (const LazyPtr& result : entry->results) {
      // Only the key's facts may reach the graph.
      Value value = describe(*result, entry->recipe->placement);
      value.parameter = entry->recipe->parameter;
      node.results.push_back(graph.add_value(std::move(value)));
    }
    graph.nodes.push_back(std::move(node));
  }
  for (const LazyPtr& output : outputs_) graph.outputs.push_back(output->id);
  return graph;
}

std::vector<Input> Cut::inputs() const {
  std::vector<Input> inputs;
  inputs.reserve(inputs_.size());
  for (const LazyPtr& input : inputs_) {
    inputs.push_back({input->buffer, input->host, input->buffer && !outlives_the_cut(*input)});
  }
  return inputs;
}

std::vector<c10::IValue> Cut::scalars() const {
  std::vector<c10::IValue> all;
  for (const Entry* entry : running_) all.insert(all.end(), entry->scalars.begin(), entry->scalars.end());
  return all;
}

void Cut::hand_over(const std::vector<BufferPtr>& buffers) {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    snapshots_.push_back(std::exchange(outputs_[i]->host, {}));
    outputs_[i]->buffer = buffers[i];
  }
}

Tape Cut::take_back() {
  for (size_t i = 0; i < snapshots_.size(); ++i) {
    outputs_[i]->host = std::move(snapshots_[i]);
    outputs_[i]->buffer = nullptr;
  }
  return std::move(taken_);
}

}  // namespace plait
