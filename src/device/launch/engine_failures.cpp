// The part of engine.h that undoes failed and interrupted steps, and raises their errors.
#include <c10/util/ScopeExit.h>

#include "base/message.h"
#include "device/launch/engine.h"
#include "device/launch/flush.h"
#include "runtime/threads.h"

namespace plait {
namespace {

std::exception_ptr too_late_to_undo(const std::optional<Failure>& failure) {
  const char* note =
      "It came after the step had begun to overwrite its inputs, so the tensors that the step "
      "wrote, such as weights, have no value any more. Load them again.";
  try {
    if (failure) std::rethrow_exception(failure->error);
    throw std::runtime_error("plait: the program was interrupted.");
  } catch (c10::Error& error) {
    error.add_context(note);
    return std::current_exception();
  } catch (const std::exception& error) {
    return std::make_exception_ptr(std::runtime_error(concat(error.what(), "\n", note)));
  }
}

}  // namespace

Runtime::Poll Engine::poll() {
  return [this] {
    try {
      if (is_main_thread()) check_signals();
    } catch (...) {
      interrupted_at_ = runtime_.last_launched();
      // Other processes cannot be asked to undo a step.
      if (peers_ == nullptr) runtime_.cancel(/*forced=*/false);
      throw;
    }
  };
}

void Engine::finish(bool was_interrupted) {
  const auto stop_the_devices = c10::make_scope_exit([&] {
    runtime_.cancel(/*forced=*/true);
    runtime_.wait_for_all();
    const std::scoped_lock lock(mutex_);
    errors_.clear();
  });
  if (was_interrupted || (interrupted_at_ > 0 && interrupted_at_ == runtime_.last_launched())) return;
  wait();
  const std::scoped_lock lock(mutex_);
  if (!errors_.empty()) raise(errors_.begin()->second);
}

std::unique_lock<std::mutex> Engine::lock_and_raise() {
  if (runtime_.has_failed()) runtime_.wait_for_all(poll());
  std::unique_lock lock(mutex_);
  raise_if_failed();
  return lock;
}

void Engine::raise_if_failed() {
  undo_failed_steps();
  raise_own_error();
}

void Engine::undo_failed_steps() {
  const std::vector<std::unique_ptr<Execution>> failed = runtime_.take_failed();
  if (failed.empty()) return;
  const Execution& first = *failed.front();
  std::exception_ptr error;
  uint64_t serial = 0;
  std::map<Author, uint64_t> stopped;
  if (!first.undo) {
    error = too_late_to_undo(first.failure);
    stopped[current_author()] = 0;
  } else if (first.failure) {
    error = first.failure->error;
    const auto& flush = static_cast<Flush&>(*first.undo);
    const int origin = std::max(first.failure->origin, 0);
    // The op may be one of another process's graph, so all of them undo the whole step.
    const bool is_of_any_graph = separates_ && first.reach().peers != nullptr;
    serial = flush.running()[is_of_any_graph ? std::min(origin, flush.start_of_step()) : origin]->serial;
  }
  for (auto execution = failed.rbegin(); execution != failed.rend(); ++execution) {
    if ((*execution)->undo) trace_.merge(static_cast<Flush&>(*(*execution)->undo).take_back());
    for (const BufferPtr& output : (*execution)->outputs()) output->error = (*execution)->undo ? nullptr : error;
  }
  if (error) fail_from(serial, error, std::move(stopped));
}

void Engine::fail_from(uint64_t serial, const std::exception_ptr& error, std::map<Author, uint64_t> stopped) {
  trace_.fail_from(serial, error, stopped);
  for (const auto& [author, stop] : stopped) {
    errors_.try_emplace(author, error);
    stops_[author].push_back(stop);
  }
}

std::pair<uint64_t, std::vector<uint64_t>> Engine::progress() {
  const std::scoped_lock lock(mutex_);
  const auto own = stops_.find(current_author());
  return {serial_, own != stops_.end() ? own->second : std::vector<uint64_t>{}};
}

// The main thread stands in for one that has ended.
void Engine::raise_own_error() {
  for (const auto& [author, error] : errors_) {
    if (author == current_author() || (is_main_thread() && has_ended(author))) raise(error);
  }
}

void Engine::raise(std::exception_ptr error) {
  std::erase_if(errors_, [&](const auto& entry) { return entry.second == error; });
  std::rethrow_exception(std::move(error));
}

}  // namespace plait
