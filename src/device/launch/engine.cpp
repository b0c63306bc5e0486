#include "device/launch/engine.h"

#include <c10/core/GradMode.h>

#include "base/message.h"
#include "device/launch/host_integers.h"
#include "device/record/backward_lines.h"
#include "device/record/recorder.h"
#include "runtime/threads.h"

namespace plait {
namespace {

constexpr int64_t kMaxPartialFlushes = 64;
constexpr const char* kCannotRun = "plait: a value is needed here, but the ops are only being recorded.";

// Never destroyed: tensors, and autograd's threads, outlive static destructors.
std::atomic<Engine*> engine{nullptr};

}  // namespace

Engine::Engine(std::unique_ptr<Backend> backend, int64_t devices, Peers* peers)
    : peers_(peers), runtime_(std::move(backend), devices, peers), programs_(topology(), runtime_.backend()) {
  if (peers != nullptr) agreement_ = new Agreement(*peers, runtime_);
}

void Engine::start(std::unique_ptr<Backend> backend, int64_t devices, Peers* peers) {
  PLAIT_ASSERT(!started());
  watch_for_forks();
  engine = new Engine(std::move(backend), devices, peers);
}

bool Engine::started() { return engine != nullptr; }

Engine& Engine::get() {
  TORCH_CHECK(started(), "plait: the runtime has not started. Call plait.use_spmd() first.");
  TORCH_CHECK(!in_forked_child(),
              "plait: the device cannot be used in a forked process, such as a DataLoader's worker. Keep the data "
              "set on the CPU, and move its batches in the main process, or with plait.MpDeviceLoader.");
  return *engine;
}

void Engine::sync() {
  TORCH_CHECK(diverted_ == nullptr, kCannotRun);
  if (std::unique_lock lock = lock_and_raise(); !trace_.entries.empty()) {
    lock.unlock();
    runtime_.wait_until_ready(poll());
  }
  const auto pairs = parameters_with_gradients();
  Recorder recorder;
  raise_if_failed();
  // Processes may have met their parameters in different orders, as by going through a set.
  Shape order = iota(pairs.size());
  std::ranges::stable_sort(order, {}, [&](int64_t i) {
    const LazyPtr& value = cell_of(pairs[i].second).content().value;
    return value ? value->serial : 0;
  });
  for (const int64_t i : order) recorder.place_gradient(pairs[i].first, pairs[i].second);
  recorder.keep_updated_tensors_in_place();
  ++epoch_;
  uploaded_bytes_ = partial_flushes_ = lone_flushes_ = 0;
  captured_ops_ = 0;
  too_long_ = uses_parameters_ = false;
  if (!dry_run_) return launch(nullptr);
  if (const std::unique_ptr<Flush> flush = dry_run_->flush(trace_); !flush->empty())
    dry_run_->add(*flush, programs_.graph_of(*flush), /*runs=*/false);
}

void Engine::wait() {
  runtime_.wait_for_all(poll());
  lock_and_raise();
}

// Only a full flush lets go of what was overwritten, so a loop must not go on with partial ones for ever.
bool Engine::runs_only_ancestors(const Lazy& value, const Cell& cell) {
  // One process may be reading alone. It must leave the rest of its trace as the others have theirs.
  if (peers_ != nullptr && !Flush::is_shared(trace_, &value)) {
    return Flush::is_shared(trace_, nullptr) || ++lone_flushes_ <= kMaxPartialFlushes;
  }
  // Models test their masks in the middle of a step. That should not flush the step in two.
  return !value.from_parameter && cell.written_in != epoch_ && ++partial_flushes_ <= kMaxPartialFlushes;
}

std::optional<bool> Engine::decide_on_host(const at::Tensor& tensor) {
  if (diverted_ != nullptr || tensor.scalar_type() != at::kBool) return std::nullopt;
  const std::unique_lock lock = lock_and_raise();
  const LazyPtr value = cell_of(tensor).content().value;
  if (!value || !value->is_pending() || value->type->dtype != DType::boolean || value->type->bytes() != 1)
    return std::nullopt;
  // Another process may have computed an ancestor, and then needs this one's help.
  if (peers_ != nullptr && Flush::is_shared(trace_, value.get())) return std::nullopt;
  const at::Tensor decided = evaluate_on_host(trace_, *value);
  return decided.defined() ? std::optional(*decided.const_data_ptr<bool>()) : std::nullopt;
}

void Engine::materialize(const at::Tensor& tensor) {
  TORCH_CHECK(diverted_ == nullptr, kCannotRun);
  const Location line = locate();
  while (true) {
    std::unique_lock lock = lock_and_raise();
    const LazyPtr value = cell_of(tensor).content().value;
    if (!value) return;
    if (const uint64_t execution = value->buffer ? value->buffer->execution : 0;
        !runtime_.has_finished(execution)) {
      lock.unlock();
      runtime_.wait_for(execution, poll());
      continue;
    }
    // A step that another thread's failure drops is pending again.
    raise_if_failed();
    if (const std::exception_ptr error = value->buffer ? value->buffer->error : value->error) raise(error);
    if (!value->is_pending()) return;

    TORCH_CHECK(!dry_run_ || !value->from_parameter, "plait.explain runs nothing, but ",
                to_string(with_backward_line(line)),
                " reads a value that depends on the parameters. Leave that read out of the function, and return "
                "the tensor instead.");
    if (!runtime_.is_ready()) {
      lock.unlock();
      runtime_.wait_until_ready(poll());
    } else if (dry_run_ || runs_only_ancestors(*value, cell_of(tensor))) {
      launch(value.get());
      PLAIT_ASSERT(!value->is_pending());
    } else {
      lock.unlock();
      sync();
    }
  }
}

void Engine::launch(const Lazy* target) {
  while (peers_ != nullptr && Flush::is_shared(trace_, target)) {
    // Every process then knows of the same failures.
    runtime_.wait_until_ready();
    raise_if_failed();
    launch(target, Flush::Extent::shared);
    if (target != nullptr) return;
  }
  launch(target, Flush::Extent::all);
}

void Engine::launch(const Lazy* target, Flush::Extent extent) {
  bool shared = extent == Flush::Extent::shared;
  const bool by_all = shared || peers_ == nullptr;
  auto flush = std::make_unique<Flush>(trace_, target, extent);
  std::unique_ptr<Execution> execution;
  Program program;
  try {
    MemoryLimits limits = residents_.limits_for(*flush);
    if (shared && separates_) {
      program = agreement_->agree_on_common_part(flush, trace_, target, programs_, limits);
      shared = program.executable->common_part != 0;  // otherwise another process may have nothing to run
    } else if (shared) {
      agreement_->agree(flush, trace_, target, programs_.settings(), limits);
    }
    if (flush->empty()) return;
    if (dry_run_) dry_run_->add(*flush, programs_.graph_of(*flush, by_all), /*runs=*/true);
    std::vector<Input> inputs = flush->inputs();
    if (extent == Flush::Extent::shared) agreement_->restrict_donation(inputs);
    if (!program.executable) program = programs_.get(*flush, by_all, limits);
    TORCH_CHECK_WITH(OutOfMemoryError, program.refusal.empty(), program.refusal);
    residents_.arrange_for(*flush, program.executable->program, program.offloads_idle);
    execution = runtime_.prepare(program.executable, std::move(inputs), flush->scalars(), shared);
  } catch (const c10::OutOfMemoryError&) {
    // As if the step's first op had run out, so that an optimizer's new state is still good for a smaller batch.
    const uint64_t serial = flush->running()[program.refused_from.value_or(flush->start_of_step())]->serial;
    trace_.merge(flush->take_back());
    fail_from(serial, std::current_exception());
    raise(std::current_exception());
  } catch (...) {
    // The graph fails as a whole, or every later step would meet it again.
    const uint64_t first = flush->empty() ? serial_ + 1 : flush->running().front()->serial;
    for (const Entry* entry : flush->running()) {
      for (const LazyPtr& result : entry->results) result->error = std::current_exception();
    }
    trace_.merge(flush->take_back());
    fail_from(first, std::current_exception());
    raise(std::current_exception());
  }
  execution->profile = profile_;
  execution->locations.reserve(flush->running().size());
  for (const Entry* entry : flush->running()) execution->locations.push_back(entry->location);
  // What one process runs alone must not change how the others' programs see an upload.
  flush->hand_over(execution->outputs(), /*uploads=*/by_all);
  for (const LazyPtr& output : flush->outputs()) residents_.add(output);
  // A worker lets go of the flush as soon as it has committed.
  const std::vector<LazyPtr> touched = shared ? flush->inputs_and_outputs() : std::vector<LazyPtr>{};
  execution->undo = std::move(flush);
  runtime_.launch(std::move(execution));
  if (shared) agreement_->keep(touched, trace_);
}

void Engine::flush_if_due(c10::ArrayRef<c10::IValue> arguments) {
  const auto is_updated_weight = [&](const c10::IValue& argument) {
    if (!argument.isTensor() || !is_plait(argument.toTensor()) || !argument.toTensor().requires_grad())
      return false;
    const Cell& cell = cell_of(argument.toTensor());
    return cell.written_in == epoch_ && cell.parameter;
  };
  if (diverted_ != nullptr) return;
  for (size_t i = 0; chooses_shardings_ && c10::GradMode::is_enabled() && i < arguments.size(); ++i) {
    if (arguments[i].isTensor()) free_for_training(arguments[i].toTensor());
  }
  if (too_long_ || (c10::GradMode::is_enabled() && std::ranges::any_of(arguments, is_updated_weight))) sync();
}

std::shared_ptr<Profile> Engine::exchange_profile(std::shared_ptr<Profile> profile) {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!profile || !profile_, "plait.trace: another trace is being taken.");
  runtime_.wait_for_all();
  return std::exchange(profile_, std::move(profile));
}

void Engine::choose_shardings(AutoSharding options) {
  const std::scoped_lock lock(mutex_);
  programs_.choose_shardings(std::move(options));
  chooses_shardings_ = true;
}

void Engine::limit_memory(int64_t device_bytes, int64_t host_bytes) {
  const std::scoped_lock lock(mutex_);
  residents_.limit(device_bytes, host_bytes);
}

void Engine::count_resident(const LazyPtr& value) {
  const std::scoped_lock lock(mutex_);
  residents_.add(value);
}

void Engine::round_partials(bool rounds) {
  sync();
  const std::scoped_lock lock(mutex_);
  programs_.round_partials(rounds);
}

void Engine::separate_processes() {
  if (separates_) return;
  TORCH_CHECK_VALUE(
      !chooses_shardings_,
      "plait: auto=True needs the same batch in every process, but this loop gives each its own. Leave "
      "it out, and choose the mesh with plait.set_global_mesh.");
  sync();
  const std::scoped_lock lock(mutex_);
  programs_.separate_processes();
  trace_.process_axes = topology().process_axes();
  separates_ = true;
}

void Engine::meet_at_collective(const std::string& op) {
  if (!separates_ || diverted_ != nullptr) return;
  const Location line = locate();
  sync();
  const std::scoped_lock lock(mutex_);
  agreement_->meet_at_collective(op, line);
}

void Engine::begin_dry_run() {
  wait();
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!dry_run_, "plait.explain cannot be called within itself.");
  before_dry_run_ = {runtime_.metrics(), programs_.compiles};
  dry_run_ = std::make_unique<DryRun>(trace_, serial_);
}

void Engine::enter_module(std::string name) {
  const std::scoped_lock lock(mutex_);
  if (dry_run_) dry_run_->enter_module(std::move(name));
}

std::vector<PlannedProgram> Engine::end_dry_run() {
  const std::scoped_lock lock(mutex_);
  PLAIT_ASSERT(dry_run_ != nullptr);
  runtime_.wait_for_all();
  runtime_.set_counts(before_dry_run_);
  programs_.compiles = before_dry_run_.compiles;
  ++epoch_;
  return std::exchange(dry_run_, nullptr)->end(trace_);
}

SignaturePtr Engine::find_signature(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const SignaturePtr* known = signatures_.find(key);
  return known != nullptr ? *known : nullptr;
}

void Engine::count_on_host(const std::string& op, bool gathers) {
  const std::scoped_lock lock(mutex_);
  ++on_host_.host_ops[op];
  if (gathers) ++on_host_.gathered_ops[op];
}

Report Engine::report() {
  wait();
  const std::scoped_lock lock(mutex_);
  Report now{runtime_.metrics(), programs_.compiles};
  now.counts.add(on_host_);
  return now;
}

void Engine::reset_report() {
  wait();
  const std::scoped_lock lock(mutex_);
  runtime_.reset_metrics();
  programs_.compiles = 0;
  on_host_ = {};
}

}  // namespace plait
