#include "device/launch/flush.h"

#include <algorithm>

namespace plait {
namespace {

uint64_t next_stamp() {
  static uint64_t last = 0;
  return ++last;
}

// The flags of pending values are those that `is_shared` last set.
bool has_shared_part(const Trace& trace, const Entry& entry) {
  const auto is_split = [&](const LazyPtr& value) {
    const ConstraintPtr& constraint = value->known_constraint();
    return value->per_device || (value->invites_splitting && value->is_pending()) ||
           (constraint && trace.needs_peers(constraint->sharding));
  };
  const auto is_shared = [&](const LazyPtr& value) {
    return is_split(value) || (value->is_pending() && value->shared);
  };
  return std::ranges::any_of(entry.operands, is_shared) || std::ranges::any_of(entry.results, is_split) ||
         (entry.signature->body && entry.signature->body->constrains && trace.process_axes.empty());
}

// Completes `node` from the signature, or puts the signature's body in its place. Gives the results.
std::vector<ValueId> add_nodes(Graph& graph, const Signature& signature, Node node) {
  if (!signature.body) {
    const auto is_per_device = [&](ValueId id) { return graph.values[id].per_device; };
    const bool per_device = signature.per_device.value_or(std::ranges::any_of(node.operands, is_per_device));
    node.call = signature.call;
    for (const LayoutPtr& result : signature.results)
      node.results.push_back(
          graph.add_value({result->type, signature.constraint, signature.parameter, per_device}));
    return graph.nodes.emplace_back(std::move(node)).results;
  }
  std::vector<ValueId> values = std::exchange(node.operands, {});
  for (const Body::Step& step : signature.body->steps) {
    Node inner = node;
    inner.first_scalar += step.first_scalar;
    for (const int operand : step.operands) inner.operands.push_back(values[operand]);
    for (const ValueId result : add_nodes(graph, *step.signature, std::move(inner))) values.push_back(result);
  }
  std::vector<ValueId> results;
  for (const int result : signature.body->results) results.push_back(values[result]);
  return results;
}

}  // namespace

Flush::Flush(Trace& trace, const Lazy* target, Extent extent, const Fingerprints& also, uint64_t last)
    : stamp_(next_stamp()) {
  select(trace, target, extent, also, last);
  number_values(also);
}

bool Flush::is_shared(const Trace& trace, const Lazy* target) {
  bool any = false;
  for (const Entry& entry : trace.entries) {
    const bool shared = has_shared_part(trace, entry);
    for (const LazyPtr& result : entry.results) result->shared = shared;
    any |= shared;
  }
  return target != nullptr ? target->shared : any;
}

Lazy& Flush::visit(const LazyPtr& value) const {
  if (value->stamp != stamp_) {
    value->stamp = stamp_;
    value->id = -1;
    value->needed = value->kept = value->feeds_shared = false;
  }
  return *value;
}

void Flush::select(Trace& trace, const Lazy* target, Extent extent, const Fingerprints& also, uint64_t last) {
  const auto wanted = [&](const LazyPtr& value) {
    Lazy& result = visit(value);
    const bool for_others = also.contains(result.fingerprint);
    // Another thread may drop a tensor at any time, so this is settled once.
    result.kept |= result.holders > 0 || for_others;
    return result.needed || for_others || (target != nullptr ? &result == target : result.kept);
  };
  enum class Fate : uint8_t { runs, stays, dies };
  std::vector<Fate> fates(trace.entries.size());
  for (size_t i = fates.size(); i-- > 0;) {
    const Entry& entry = trace.entries[i];
    // An op with no result is there for its effect, such as an assertion.
    const bool live = entry.results.empty() ? target == nullptr : std::ranges::count_if(entry.results, wanted) > 0;
    const bool in_extent =
        extent == Extent::all || target != nullptr || has_shared_part(trace, entry) ||
        std::ranges::any_of(entry.results, [](const LazyPtr& result) { return result->feeds_shared; });
    const Fate otherwise = live || target != nullptr ? Fate::stays : Fate::dies;
    fates[i] = live && in_extent && entry.serial <= last ? Fate::runs : otherwise;
    for (const LazyPtr& operand : entry.operands) {
      visit(operand).needed |= live;
      operand->kept |= fates[i] == Fate::stays;
      operand->feeds_shared |= in_extent;
    }
  }
  if (target == nullptr) taken_.writes = std::exchange(trace.writes, {});
  for (const Write& write : trace.writes) visit(write.before.value).kept = true;
  if (std::ranges::count(fates, Fate::stays) == 0) {
    taken_.entries.swap(trace.entries);
    trace.entries.reserve(fates.size());
  } else {
    std::vector<Entry> left;
    for (size_t i = 0; i < fates.size(); ++i)
      (fates[i] == Fate::stays ? left : taken_.entries).push_back(std::move(trace.entries[i]));
    trace.entries = std::move(left);
    std::erase(fates, Fate::stays);
  }
  for (size_t i = 0; i < fates.size(); ++i) {
    if (fates[i] == Fate::runs) running_.push_back(&taken_.entries[i]);
  }
}

void Flush::number_values(const Fingerprints& also) {
  ValueId next = 0;
  key_.reserve(running_.size() * 6);
  for (const Entry* entry : running_) {
    key_.push_back(entry->signature->id ^ static_cast<int64_t>(entry->phase));
    for (const LazyPtr& operand : entry->operands) {
      if (operand->id < 0) {
        operand->id = next++;
        inputs_.push_back(operand);
        donated_.push_back(!outlives(*operand));
        if (operand->host.defined() && (outlives(*operand) || also.contains(operand->fingerprint)))
          outputs_.push_back(operand);
      }
      key_.push_back(operand->id);
    }
    for (const LazyPtr& result : entry->results) {
      result->id = next++;
      if (outlives(*result)) outputs_.push_back(result);
    }
  }
  key_.push_back(-1);
  for (const LazyPtr& input : inputs_) {
    const ConstraintPtr& constraint = input->known_constraint();
    key_.push_back((input->parameter ? 1 : 0) + (input->per_device ? 2 : 0) + (constraint ? 4 : 0));
    append_key(key_, *input->type);
    if (constraint) append_key(key_, *constraint);
  }
  for (const LazyPtr& output : outputs_) key_.push_back(output->id);
}

int Flush::start_of_step() const {
  const auto first = std::ranges::find_if(running_, [](const Entry* entry) {
    const auto uses_parameters = [](const LazyPtr& value) { return value->from_parameter; };
    return std::ranges::any_of(entry->operands, uses_parameters) &&
           !std::ranges::all_of(entry->operands, uses_parameters);
  });
  return first != running_.end() ? static_cast<int>(first - running_.begin()) : 0;
}

Graph Flush::graph() const {
  Graph graph;
  // By the ids of the lazy values.
  std::vector<ValueId> ids;
  int scalar_count = 0;
  for (int origin = 0; origin < std::ssize(running_); ++origin) {
    const Entry& entry = *running_[origin];
    std::vector<ValueId> operands;
    for (const LazyPtr& operand : entry.operands) {
      if (operand->id == std::ssize(ids))
        ids.push_back(graph.add_input({*operand->type,
                                       operand->known_constraint(),
                                       operand->parameter,
                                       operand->per_device,
                                       {},
                                       operand->annotated_at}));
      operands.push_back(ids[operand->id]);
    }
    const Node node{nullptr,        std::move(operands),           {}, scalar_count, origin,
                    entry.location, {entry.module, 0, entry.phase}};
    for (const ValueId result : add_nodes(graph, *entry.signature, node)) ids.push_back(result);
    if (entry.signature->constraint) graph.values.back().annotated_at = entry.results[0]->annotated_at;
    scalar_count += static_cast<int>(entry.scalars.size());
  }
  for (const LazyPtr& output : outputs_) graph.outputs.push_back(ids[output->id]);
  complete_scopes(graph);
  return graph;
}

std::vector<LazyPtr> Flush::inputs_and_outputs() const {
  std::vector<LazyPtr> values = inputs_;
  values.insert(values.end(), outputs_.begin(), outputs_.end());
  return values;
}

std::vector<Input> Flush::inputs() const {
  std::vector<Input> inputs;
  inputs.reserve(inputs_.size());
  for (const LazyPtr& input : inputs_) {
    inputs.push_back({input->buffer, input->host, input->buffer && !outlives(*input)});
  }
  return inputs;
}

std::vector<c10::IValue> Flush::scalars() const {
  std::vector<c10::IValue> all;
  for (const Entry* entry : running_) all.insert(all.end(), entry->scalars.begin(), entry->scalars.end());
  return all;
}

void Flush::hand_over(const std::vector<BufferPtr>& buffers, bool uploads) {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (snapshots_.emplace_back(outputs_[i]->host).defined() && !uploads) continue;
    outputs_[i]->host.reset();
    outputs_[i]->buffer = buffers[i];
  }
}

Trace Flush::take_back() {
  for (size_t i = 0; i < snapshots_.size(); ++i) {
    outputs_[i]->host = std::move(snapshots_[i]);
    outputs_[i]->buffer = nullptr;
  }
  return std::move(taken_);
}

}  // namespace plait
