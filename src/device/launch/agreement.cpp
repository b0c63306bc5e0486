#include "device/launch/agreement.h"

#include <algorithm>
#include <thread>

#include "base/hash.h"
#include "base/message.h"
#include "runtime/comm/packet.h"

namespace plait {
namespace {

std::string lines_by_rank(const std::vector<std::string>& texts) {
  std::string lines;
  for (auto text = texts.begin(); text != texts.end(); ++text) {
    if (std::find(texts.begin(), text, *text) != text) continue;
    Shape ranks = iota(texts.size());
    std::erase_if(ranks, [&](int64_t rank) { return texts[rank] != *text; });
    lines += concat("\n  ", ranks.size() == 1 ? "rank " : "ranks ", join(ranks), ": ", *text);
  }
  return lines;
}

}  // namespace

std::string describe(const Entry& entry) {
  const auto operand = [](const LazyPtr& value) {
    const ConstraintPtr& constraint = value->known_constraint();
    return to_string(*value->type) +
           (constraint && constraint->sharding.is_tiled() ? " " + to_string(constraint->sharding) : "");
  };
  return concat(entry.signature->call->op, "(", join(entry.operands, ", ", operand), ") at ",
                to_string(entry.location));
}

Agreement::Agreement(Peers& peers, Runtime& runtime) : peers_(peers), runtime_(runtime) {
  std::thread([this] { serve(); }).detach();
}

bool Agreement::any_has_bit(const std::vector<Key>& summaries, size_t bit) {
  return std::ranges::any_of(summaries,
                             [&](const Key& summary) { return (summary[kBits + bit / 64] >> bit % 64 & 1) != 0; });
}

bool Agreement::all_agree(const std::vector<Key>& summaries, Field field) {
  return std::ranges::all_of(summaries, [&](const Key& summary) { return summary[field] == summaries[0][field]; });
}

size_t Agreement::first_difference(const std::vector<Key>& lists) {
  size_t first = lists[0].size();
  for (const Key& list : lists)
    first = std::min<size_t>(first, std::ranges::mismatch(list, lists[0]).in1 - list.begin());
  return first;
}

void Agreement::check_settings(const std::vector<Key>& summaries) {
  TORCH_CHECK_WITH(
      DistError, all_agree(summaries, kSettings),
      "plait: the processes have different settings. Give each the same arguments to use_spmd, and with "
      "auto=True the same global mesh.");
}

std::vector<Key> Agreement::share(const Key& own, int patience) {
  return peers_.share(kAgreement, own, kActivity, patience);
}

std::string Agreement::by_rank(const std::string& own) {
  return lines_by_rank(peers_.share(kAgreement, own, kActivity));
}

Key Agreement::summary(const Flush& flush, std::array<uint64_t, kBits> fields, size_t inputs) const {
  Key summary(fields.begin(), fields.end());
  summary.resize(kBits + (kept_.size() + inputs) / 64 + 1);
  size_t bit = 0;
  const auto add = [&](bool is_needed) {
    if (is_needed) summary[kBits + bit / 64] |= int64_t{1} << bit % 64;
    ++bit;
  };
  for (const Kept& kept : kept_) {
    const LazyPtr value = kept.value.lock();
    add(value && value->buffer == kept.buffer && flush.outlives(*value));
  }
  for (size_t i = 0; i < inputs; ++i) add(!flush.donated()[i]);
  return summary;
}

void Agreement::hold_the_same(std::unique_ptr<Flush>& flush, Trace& trace, const Lazy* target, uint64_t last) {
  Key own;
  for (const LazyPtr& output : flush->outputs()) own.push_back(static_cast<int64_t>(output->fingerprint));
  Flush::Fingerprints wanted;
  for (const Key& theirs : share(own)) wanted.insert(theirs.begin(), theirs.end());
  trace.merge(flush->take_back());
  flush = std::make_unique<Flush>(trace, target, Flush::Extent::shared, wanted, last);
}

void Agreement::forget_unheld(const std::vector<Key>& summaries) {
  size_t bit = 0;
  std::erase_if(kept_, [&](const Kept& /*kept*/) { return !any_has_bit(summaries, bit++); });
}

void Agreement::agree(std::unique_ptr<Flush>& flush, Trace& trace, const Lazy* target, uint64_t settings,
                      MemoryLimits& limits) {
  const auto compare = [&] {
    uint64_t data = 0;
    for (const Entry* entry : flush->running()) data = mix(data, entry->fingerprint);
    return share(summary(*flush,
                         {hash_of(flush->key()), data, settings, static_cast<uint64_t>(limits.device),
                          static_cast<uint64_t>(limits.host), static_cast<uint64_t>(limits.idle)},
                         flush->donated().size()));
  };
  std::vector<Key> summaries = compare();
  if (!all_agree(summaries, kOps)) {
    hold_the_same(flush, trace, target);
    summaries = compare();
  }
  check_settings(summaries);
  const bool same_ops = all_agree(summaries, kOps);
  TORCH_CHECK_WITH(DistError, same_ops && all_agree(summaries, kData), explain_difference(*flush, same_ops));
  check_replicas(*flush);

  for (const Key& theirs : summaries) {
    limits = {std::min(limits.device, theirs[kDeviceLimit]), std::min(limits.host, theirs[kHostLimit]),
              std::max(limits.idle, theirs[kIdle])};
  }
  for (size_t i = 0; i < flush->donated().size(); ++i) {
    if (any_has_bit(summaries, kept_.size() + i)) flush->withhold(i);
  }
  forget_unheld(summaries);
}

std::string Agreement::explain_difference(const Flush& flush, bool same_ops) {
  const std::vector<const Entry*>& entries = flush.running();
  Key ops;
  Key data;
  for (const Entry* entry : entries) {
    Key op{entry->signature->id};
    for (const LazyPtr& operand : entry->operands) {
      op.push_back(operand->id);
      if (operand->known_constraint()) append_key(op, *operand->known_constraint());
    }
    ops.push_back(static_cast<int64_t>(hash_of(op)));
    data.push_back(static_cast<int64_t>(entry->fingerprint));
  }
  const size_t first = first_difference(share(same_ops ? data : ops));
  const std::string where =
      first < entries.size() ? describe(*entries[first]) : "no more ops before the step is cut";
  if (!same_ops) {
    return "plait: the processes are about to run different programs. They first differ here:" + by_rank(where) +
           "\nEvery process must run the same ops on split tensors. Before one alone uses a result, call "
           "plait.sync().";
  }

  const Entry& entry = *entries[first];
  Key own;
  for (const LazyPtr& operand : entry.operands) own.push_back(static_cast<int64_t>(operand->fingerprint));
  own.push_back(static_cast<int64_t>(entry.fingerprint));
  const std::vector<Key> fingerprints = share(own);
  const size_t operand = first_difference(fingerprints);
  std::vector<std::string> versions;
  for (const Key& theirs : fingerprints) {
    versions.push_back(concat("version ", std::ranges::find(fingerprints, theirs) - fingerprints.begin()));
  }
  const std::string cause = operand < entry.operands.size()
                                ? concat("A tensor of type ", to_string(*entry.operands[operand]->type),
                                         " is not the same in all of them. A CPU tensor that is moved to the "
                                         "device must be. Give every process "
                                         "the same seed before it builds the model or shuffles the data; if each "
                                         "should bring its own rows of a "
                                         "batch, use ShardingSpec(..., minibatch=True).")
                            : entry.signature->call->op == ops::kRandom
                                ? "Their random numbers differ. Give every process the same seed."
                                : "A number that is passed to the op is not the same in all of them.";
  return concat("plait: the processes have different data for ", where, ":", lines_by_rank(versions), "\n", cause);
}

// The shards that each process brought by itself must be equal where they are replicas.
void Agreement::check_replicas(const Flush& flush) {
  std::vector<const Buffer*> brought;
  Key own;
  for (const LazyPtr& input : flush.input_values()) {
    if (!input->buffer || input->buffer->shard_hashes.empty() || input->buffer->number != 0) continue;
    brought.push_back(input->buffer.get());
    own.insert(own.end(), input->buffer->shard_hashes.begin(), input->buffer->shard_hashes.end());
  }
  if (brought.empty()) return;
  const std::vector<Key> hashes = share(own);
  const Topology& topology = runtime_.topology();
  for (size_t b = 0; b < brought.size(); ++b) {
    const auto hash = [&](int64_t device) {
      return hashes[topology.process_of(device)].at(b * topology.local_count + device % topology.local_count);
    };
    const Axes replicas = remaining_axes(brought[b]->constraint->sharding.axes(), topology.device_count());
    for (int64_t device = 0; device < topology.device_count(); ++device) {
      const int64_t first = with_tile_index(replicas, device, 0);
      TORCH_CHECK_WITH(
          DistError, hash(device) == hash(first), "plait: ranks ", topology.process_of(first), " and ",
          topology.process_of(device), " hold the same part of a tensor of type ", to_string(brought[b]->type),
          ", but brought different data for it. Processes that differ only on axes that the spec omits must "
          "load the same rows.");
    }
  }
}

void Agreement::restrict_donation(std::vector<Input>& inputs) const {
  std::unordered_set<const Buffer*> held;
  for (const Kept& kept : kept_) held.insert(kept.buffer.get());
  for (Input& input : inputs) {
    // It is not yet known who holds the shards that the processes brought themselves.
    if (input.donated) input.donated = !held.contains(input.buffer.get()) && input.buffer->shard_hashes.empty();
  }
}

void Agreement::keep(const std::vector<LazyPtr>& values, const Trace& trace) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(buffers_, [](const auto& entry) { return entry.second.expired(); });
  for (const LazyPtr& value : values) {
    const BufferPtr& buffer = value->buffer;
    if (!buffer || buffer->number != 0 || !trace.needs_peers(buffer->constraint->sharding)) continue;
    buffer->number = ++last_number_;
    buffers_[buffer->number] = buffer;
    kept_.push_back({value, buffer});
  }
  numbered_.notify_all();
}

at::Tensor Agreement::fetch(const Buffer& buffer, int64_t device) {
  const int64_t owner = runtime_.topology().process_of(device);
  peers_.post(owner, {Channel::fetch}, text_tensor(concat(buffer.number, " ", device)));
  const Tag reply{Channel::fetched, {buffer.number, device}};
  TORCH_CHECK_WITH(
      DistError, text_of(peers_.take(owner, reply, "reading a split tensor")) == "here", "plait: rank ", owner,
      " no longer has its shard of this tensor. Keep the tensor in every process until it has been read.");
  at::Tensor shard = peers_.take(owner, reply, "reading a split tensor");
  check_arrival(shard, local_shape(buffer.constraint->sharding, buffer.type.shape, device), buffer.type.dtype,
                owner);
  return shard;
}

void Agreement::serve() {
  while (true) {
    const auto [peer, request] = peers_.take_fetch_request();
    int64_t number = 0;
    int64_t device = 0;
    std::istringstream(text_of(request)) >> number >> device;
    std::unique_lock lock(mutex_);
    numbered_.wait(lock, [&] { return last_number_ >= number; });  // this process may still be compiling
    const auto known = buffers_.find(number);
    const BufferPtr buffer = known == buffers_.end() ? nullptr : known->second.lock();
    lock.unlock();
    if (buffer) runtime_.wait_for(buffer->execution);
    const at::Tensor shard = buffer ? buffer->shard(device) : at::Tensor();
    const Tag reply{Channel::fetched, {number, device}};
    peers_.post(peer, reply, text_tensor(shard.defined() ? "here" : "gone"));
    if (shard.defined()) peers_.post(peer, reply, shard.cpu());
  }
}

}  // namespace plait
