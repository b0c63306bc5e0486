#include "runtime/execution.h"

#include "base/message.h"
#include "runtime/pieces.h"

namespace plait {
namespace {

// A small view must not keep a large buffer alive after the step.
at::Tensor compact(at::Tensor tensor) {
  return tensor.storage().nbytes() > tensor.nbytes() + tensor.nbytes() / 8 ? tensor.clone() : std::move(tensor);
}

// Makes what a kernel gave into what was promised when the op was recorded.
at::Tensor conform(const Frame& frame, int index, at::Tensor result) {
  if (!result.defined()) return frame.new_result(index).zero_();
  PLAIT_ASSERT(result.sizes() == c10::IntArrayRef(frame.result_shapes[index]), "result ", index, " of ",
               to_string(frame.program, frame.node), " has the shape ", result.sizes());
  if (result.is_conj() || result.is_neg()) result = result.resolve_conj().resolve_neg();
  return result.scalar_type() == frame.result_dtype(index) ? result : result.to(frame.result_dtype(index));
}

}  // namespace

Execution::Execution(std::shared_ptr<const Executable> executable, std::vector<Input> inputs,
                     std::vector<c10::IValue> scalars, int64_t device_count, bool spin)
    : executable_(std::move(executable)),
      inputs_(std::move(inputs)),
      scalars_(std::move(scalars)),
      commit_point_(executable_->has_run ? executable_->commit_point : executable_->first_commit_point),
      transport_(executable_->exchange_count, device_count, spin) {
  for (const ValueId id : executable_->program.outputs) {
    const Value& value = executable_->program.values[id];
    outputs_.push_back(
        std::make_shared<Buffer>(value.type, value.placement, std::vector<at::Tensor>(device_count)));
  }
}

bool Execution::run(int64_t device) {
  int origin = -1;
  try {
    run_steps(device, origin);
    return true;
  } catch (const Aborted&) {
    return false;
  } catch (...) {
    fail(origin);
    return false;
  }
}

void Execution::abort() { transport_.abort(); }

void Execution::fail(int origin) {
  const Location location = origin >= 0 && origin < std::ssize(locations) ? locations[origin] : Location::unknown;
  const std::string context = concat("The op was called at ", to_string(location), ", and plait ran it later.");
  std::exception_ptr error;
  try {
    throw;
  } catch (c10::Error& thrown) {
    thrown.add_context(context);
    error = std::current_exception();
  } catch (const std::exception& thrown) {
    error = std::make_exception_ptr(std::runtime_error(concat(thrown.what(), "\n", context)));
  } catch (...) {
    error = std::current_exception();
  }
  {
    const std::scoped_lock lock(failure_mutex_);
    if (!failure || origin < failure->origin) failure = {error, origin};
  }
  abort();
}

void Execution::commit(int64_t device) {
  if (transport_.barrier()) {
    undo.reset();
    for (Input& input : inputs_) input.host.reset();
  }
  for (const Input& input : inputs_) {
    if (input.donated) input.buffer->shards[device].reset();
  }
}

void Execution::run_steps(int64_t device, int& origin) {
  const Graph& program = executable_->program;
  std::vector<at::Tensor> values(program.values.size());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const ValueId id = program.inputs[i];
    const Input& input = inputs_[i];
    values[id] =
        input.buffer ? input.buffer->shards[device] : take_shard(input.host, program.values[id].sharding, device);
  }
  for (size_t n = 0; n <= program.nodes.size(); ++n) {
    if (n == commit_point_) commit(device);
    if (n == program.nodes.size()) break;
    origin = program.nodes[n].origin;
    run_step(n, device, values);
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    at::Tensor& output = values[program.outputs[i]];
    outputs_[i]->shards[device] = output = compact(std::move(output));
  }
}

void Execution::run_step(size_t index, int64_t device, std::vector<at::Tensor>& values) {
  const Node& node = executable_->program.nodes[index];
  const Step& step = executable_->steps[index];
  const Step::Local& local = step.locals[device];
  Frame frame{executable_->program, node, device, local.result_shapes, scalars_.data() + node.first_scalar, {}, {}};
  for (size_t i = 0; i < node.operands.size(); ++i) {
    at::Tensor& held = values[node.operands[i]];
    frame.operands.push_back(step.last_use[i] ? std::move(held) : held);
  }
  frame.results.resize(node.results.size());
  const auto wanted = [&](int r) { return !step.unread[r]; };

  if (step.exchange) {
    frame.results[0] =
        transport_.exchange(step.exchange_index, *step.exchange, device, frame.operands[0], local.result_shapes[0]);
  } else if (local.idle) {
    for (int r = 0; r < std::ssize(node.results); ++r) {
      if (wanted(r))
        fill_with_identity(frame.results[r] = frame.new_result(r), frame.result_value(r).sharding.reduction);
    }
  } else {
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (step.written[i] && !is_own(frame.operands[i])) frame.operands[i] = frame.operands[i].clone();
    }
    step.kernel(frame);
  }
  for (int r = 0; r < std::ssize(node.results); ++r) {
    if (wanted(r)) values[node.results[r]] = conform(frame, r, std::move(frame.results[r]));
  }
}

}  // namespace plait
