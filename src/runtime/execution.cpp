#include "runtime/execution.h"

#include "base/message.h"
#include "ir/ops.h"
#include "runtime/kernels/checks.h"
#include "runtime/pieces.h"

namespace plait {
namespace {

constexpr int64_t kLeastCheckedGrowth = 16 << 20;

std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

// A small view must not keep a large buffer alive after the step.
at::Tensor compact(at::Tensor tensor) {
  return tensor.storage().nbytes() > tensor.nbytes() + tensor.nbytes() / 8 ? tensor.clone() : std::move(tensor);
}

// Makes what a kernel gave into what was promised when the op was recorded.
at::Tensor conform(const Frame& frame, int index, c10::ScalarType dtype, at::Tensor result) {
  if (!result.defined() || result._is_zerotensor()) return frame.new_result(index).zero_();
  PLAIT_ASSERT(result.sizes() == c10::IntArrayRef(frame.result_shapes[index]), "result ", index, " of ",
               to_string(frame.program, frame.node), " has the shape ", result.sizes());
  if (result.is_conj() || result.is_neg()) result = result.resolve_conj().resolve_neg();
  return result.scalar_type() == dtype ? result : result.to(dtype);
}

}  // namespace

Execution::Execution(std::shared_ptr<const Executable> executable, std::vector<Input> inputs,
                     std::vector<c10::IValue> scalars, const Reach& reach)
    : executable_(std::move(executable)),
      inputs_(std::move(inputs)),
      scalars_(std::move(scalars)),
      commit_(executable_->has_run ? Instruction::Kind::commit : executable_->first_commit),
      transport_(executable_->exchange_count, reach) {
  for (const ValueId id : executable_->program.outputs) {
    const Value& value = executable_->program.values[id];
    outputs_.push_back(std::make_shared<Buffer>(value.type, value.constraint,
                                                std::vector<at::Tensor>(reach.topology.device_count())));
    outputs_.back()->on_host = value.on_host;
  }
}

bool Execution::attempt(const int& origin, c10::function_ref<void()> work) {
  try {
    work();
    return true;
  } catch (const Aborted&) {
    abort();
  } catch (const std::exception& error) {
    note_failure(origin);
    abort();
    if (Peers* peers = reach().peers)
      peers->give_up(concat("rank ", peers->rank(), " failed: ", message_of(error)));
  }
  return false;
}

bool Execution::run(int64_t device, const Backend& backend, Stream& stream, Mark& done) {
  Run run{device, backend, stream, std::vector<at::Tensor>(executable_->program.values.size())};
  const bool called = attempt(run.origin, [&] { run_instructions(run); });
  const bool queued = attempt(run.origin, [&] {
    for (const auto& put_back : run.undo_log | std::views::reverse) put_back();
    done = stream.finish();
  });
  if (profile) profile->add(run.events);
  return called && queued;
}

bool Execution::wait_for(const Mark& done) {
  return attempt(-1, [&] {
    done->synchronize();
    // If the links were cut meanwhile, the results are not whole.
    if (reach().links != nullptr) reach().peers->throw_if_broken();
  });
}

void Execution::abort() { transport_.rendezvous().abort(); }

bool Execution::cancel(bool forced) {
  State expected = State::open;
  if (!state_.compare_exchange_strong(expected, State::cancelled) && !forced) return false;
  stops_ = true;
  abort();
  return true;
}

Location Execution::line_of(int origin) const {
  return origin >= 0 && origin < std::ssize(locations) ? locations[origin] : Location::unknown;
}

void Execution::note_failure(int origin) {
  const std::string context =
      concat("The op was called at ", to_string(line_of(origin)), ", and plait ran it later.");
  std::exception_ptr error;
  try {
    throw;
  } catch (const c10::DistError&) {
    error = std::current_exception();
  } catch (c10::Error& thrown) {
    thrown.add_context(context);
    error = std::current_exception();
  } catch (const std::exception& thrown) {
    error = std::make_exception_ptr(std::runtime_error(concat(thrown.what(), "\n", context)));
  }
  const std::scoped_lock lock(failure_mutex_);
  if (!failure || origin < failure->origin) failure = {error, origin};
}

// Every process takes the earliest failure of any.
void Execution::agree_on_failure(Peers& peers) {
  std::string own;
  try {
    if (failure) std::rethrow_exception(failure->error);
  } catch (const std::exception& error) {
    const bool of_index = dynamic_cast<const c10::IndexError*>(&error) != nullptr;
    own = concat(failure.value_or(Failure{}).origin, of_index ? " I" : " R", message_of(error),
                 " It failed on rank ", peers.rank(), ".");
  }
  for (const std::string& report : peers.share({Channel::commit, {reach().number}}, own, "in a step")) {
    if (report.empty() || (failure && failure->origin <= std::stoi(report))) continue;
    const size_t kind = report.find(' ') + 1;
    const c10::SourceLocation here{__func__, __FILE__, __LINE__};
    const std::string message = report.substr(kind + 1);
    failure = {report[kind] == 'I' ? std::make_exception_ptr(c10::IndexError(here, message))
                                   : std::make_exception_ptr(c10::Error(here, message)),
               std::stoi(report)};
  }
}

void Execution::commit(Run& run) {
  if (const std::optional<BadIndex> bad = run.stream.verdict()) {
    try {
      refuse_index(*bad);
    } catch (const std::exception&) {
      note_failure(bad->check->origin);
    }
  }
  // Running out of memory later on would cost the weights.
  if (const Growth& growth = executable_->growth.at(commit_)[run.device - reach().topology.first_device()];
      growth.bytes >= kLeastCheckedGrowth) {
    try {
      run.stream.check_room(growth.bytes);
    } catch (const c10::OutOfMemoryError&) {
      note_failure(growth.origin);
    }
  }
  transport_.rendezvous().barrier([&] {
    if (Peers* peers = reach().peers) agree_on_failure(*peers);
    State expected = State::open;
    if (failure || !state_.compare_exchange_strong(expected, State::committed)) throw Aborted();
    undo.reset();
    for (Input& input : inputs_) input.host.reset();
  });
  run.undo_log.clear();
  for (const Input& input : inputs_) {
    if (input.donated) input.buffer->shards[run.device].reset();
  }
  run.has_committed = true;
}

void Execution::run_instructions(Run& run) {
  const int64_t device = run.device;
  const Graph& program = executable_->program;
  std::vector<at::Tensor>& values = run.values;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const ValueId id = program.inputs[i];
    const Input& input = inputs_[i];
    const Value& value = program.values[id];
    if (!value.sharding.stage.has(device)) continue;
    values[id] = input.buffer    ? input.buffer->shards[device]
                 : value.on_host ? run.stream.offload_now(take_shard(input.host, value.sharding, device))
                                 : take_shard(run.stream, input.host, value.sharding, device);
  }
  for (const auto& [kind, n] : executable_->instructions) {
    using enum Instruction::Kind;
    if (stops_.load(std::memory_order_relaxed)) throw Aborted();
    if (n >= 0) run.origin = program.nodes[n].origin;
    if (kind == commit_) this->commit(run);
    if (kind == send && reach().peers != nullptr) reach().peers->flush();
    if (kind == start) executable_->nodes[n].is_transfer ? start_transfer(n, run) : this->start(n, run);
    if (kind == compute || kind == check || kind == done) this->compute(n, run);
  }

  for (size_t i = 0; i < outputs_.size(); ++i) {
    at::Tensor& output = values[program.outputs[i]];
    if (output.defined()) outputs_[i]->shards[device] = output = compact(std::move(output));
  }
}

const PreparedNode::Local& Execution::local_of(int n, const Run& run) const {
  return executable_->nodes[n].locals[run.device - reach().topology.first_device()];
}

Exchange Execution::exchange_at(int n, const Run& run) const {
  const PreparedNode& node = executable_->nodes[n];
  return {node.exchange_index, node.remote_index, *node.exchange, run.device, run.stream};
}

void Execution::start(int n, Run& run) {
  const PreparedNode::Local& local = local_of(n, run);
  transport_.start(exchange_at(n, run), source_of(executable_->program.nodes[n], run),
                   local.absent ? nullptr : local.result_shapes.data());
}

void Execution::start_transfer(int n, Run& run) {
  if (local_of(n, run).absent) return;
  const auto& operands = executable_->nodes[n].operands;
  const at::Tensor& source = run.values[operands[0].id];
  const bool has_spare = operands.size() > 1 && operands[1].is_last && is_own(run.values[operands[1].id]);
  run.transfers[n] = executable_->program.nodes[n].is(ops::kReload)
                         ? run.stream.reload(source)
                         : run.stream.offload(source, has_spare ? run.values[operands[1].id] : at::Tensor());
}

at::Tensor Execution::finish_transfer(int n, Run& run) {
  Transfer transfer = std::move(run.transfers.extract(n).mapped());
  run.stream.wait_for(transfer.done);
  return std::move(transfer.tensor);
}

void Execution::compute(int n, Run& run) {
  try {
    profile ? profile_node(n, run) : run_node(n, run);
  } catch (const std::exception&) {
    if (reach().peers == nullptr || run.has_committed || !executable_->nodes[n].kernel) throw;
    note_failure(run.origin);
    run.idle = true;
    run_node(n, run);
  }
}

void Execution::profile_node(int n, Run& run) {
  const auto start = std::chrono::steady_clock::now();
  run_node(n, run);
  const Node& node = executable_->program.nodes[n];
  const PreparedNode& prepared = executable_->nodes[n];
  const bool moves = prepared.exchange && prepared.exchange->roles[run.device].bytes_received > 0;
  if (!moves && (is_view(node) || !stage_of(executable_->program, node).has(run.device))) return;
  const bool is_counted = prepared.exchange && prepared.exchange->collective.kind != Collective::Kind::none;
  run.events.push_back({is_counted ? to_string(prepared.exchange->collective.kind) : node.call->op, is_counted,
                        line_of(node.origin), run.device, start, std::chrono::steady_clock::now()});
}

// A device of another stage has nothing to give, but its part of the exchange needs a dtype and a place.
const at::Tensor& Execution::source_of(const Node& exchange, Run& run) const {
  at::Tensor& source = run.values[exchange.operands[0]];
  if (source.defined()) return source;
  return run.nothing = run.stream.empty({0}, to_torch(executable_->program.type(exchange.operands[0]).dtype));
}

const at::Tensor* Execution::donated_shard(const at::Tensor& tensor, int64_t device) const {
  if (!tensor.is_non_overlapping_and_dense()) return nullptr;
  for (const Input& input : inputs_) {
    if (!input.donated) continue;
    const at::Tensor& shard = input.buffer->shards[device];
    if (!shard.defined() || !shard.storage().is_alias_of(tensor.storage())) continue;
    const size_t handles = shard.is_same(tensor) ? 2 : 1;
    if (shard.use_count() != handles || tensor.use_count() != handles || shard.storage().use_count() != 3 - handles)
      return nullptr;
    static_cast<void>(c10::Storage(shard.storage()));  // as in `is_own`
    return &shard;
  }
  return nullptr;
}

void Execution::run_kernel(const PreparedNode& prepared, Frame& frame, Run& run) const {
  const at::Tensor* shard =
      prepared.can_be_undone && !run.has_committed ? donated_shard(frame.operands[0], run.device) : nullptr;
  for (size_t i = shard != nullptr ? 1 : 0; i < prepared.operands.size(); ++i) {
    if (prepared.operands[i].written && !is_own(frame.operands[i])) frame.operands[i] = frame.operands[i].clone();
  }
  if (shard == nullptr) return prepared.kernel(frame);

  // The log holds no reference to the shard, which would stand in the way of the next write.
  const auto restore = std::make_shared<Restore>();
  const at::Tensor& written = frame.operands[0];
  run.undo_log.emplace_back(
      [=, sizes = written.sizes().vec(), strides = written.strides().vec(), start = written.storage_offset()] {
        if (*restore) (*restore)(shard->as_strided(sizes, strides, start));
      });
  frame.restore = restore.get();
  prepared.kernel(frame);
}

void Execution::run_node(int n, Run& run) {
  const int64_t device = run.device;
  std::vector<at::Tensor>& values = run.values;
  const Node& node = executable_->program.nodes[n];
  const PreparedNode& prepared = executable_->nodes[n];
  const PreparedNode::Local& local = local_of(n, run);
  if (!prepared.kernel || local.absent) {
    if (prepared.exchange || !local.absent) {
      at::Tensor target = prepared.is_transfer
                              ? finish_transfer(n, run)
                              : transport_.done(exchange_at(n, run), source_of(node, run),
                                                local.absent ? nullptr : local.result_shapes.data());
      if (!prepared.results[0].is_last) values[prepared.results[0].id] = std::move(target);
    }
    for (const PreparedNode::Use& operand : prepared.operands) {
      if (operand.is_last) values[operand.id].reset();
    }
    return;
  }
  Frame frame{executable_->program,
              node,
              device + node.tile,
              run.backend,
              run.stream,
              local.result_shapes,
              scalars_.data() + node.first_scalar,
              {},
              {}};
  for (const PreparedNode::Use& operand : prepared.operands)
    frame.operands.push_back(operand.is_last ? std::move(values[operand.id]) : values[operand.id]);
  frame.results.resize(prepared.results.size());
  const auto wanted = [&](int r) { return !prepared.results[r].is_last; };

  if (local.idle || run.idle) {
    for (int r = 0; r < std::ssize(prepared.results); ++r) {
      if (wanted(r))
        fill_with_identity(frame.results[r] = frame.new_result(r), frame.result_value(r).sharding.reduction);
    }
  } else {
    if (node.updates_parameter) run.stream.reclaim();
    run_kernel(prepared, frame, run);
  }
  for (int r = 0; r < std::ssize(prepared.results); ++r) {
    const PreparedNode::Use& result = prepared.results[r];
    if (wanted(r)) values[result.id] = conform(frame, r, to_torch(result.dtype), std::move(frame.results[r]));
  }
}

}  // namespace plait
