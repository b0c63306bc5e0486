// The part of engine.h that looks after parameters.
#include <ATen/core/LegacyTypeDispatch.h>

#include "device/record/backward_lines.h"
#include "device/record/recorder.h"

namespace plait {

std::vector<std::pair<at::Tensor, at::Tensor>> Engine::parameters_with_gradients() {
  std::unique_lock lock(mutex_);
  std::erase_if(parameters_, [](const auto& entry) { return entry.first.expired() || entry.second.expired(); });
  // No lock guards `grad`, so a thread looks only at its own parameters'. Autograd's thread stands for the one that
  // waits for it, if there can be no other.
  std::map<std::thread::id, std::vector<WeakTensor>> by_trainer;
  for (const auto& [parameter, weak_cell] : parameters_) {
    const auto cell = weak_cell.lock();
    if (cell && cell->trainer != std::thread::id()) by_trainer[cell->trainer].push_back(parameter);
  }
  const bool stands_in = by_trainer.size() == 1 && in_backward();
  const std::vector<WeakTensor>& known =
      stands_in ? by_trainer.begin()->second : by_trainer[std::this_thread::get_id()];
  lock.unlock();
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  for (const WeakTensor& weak : known) {
    auto alive = weak.lock();
    if (!alive) continue;
    at::Tensor parameter(std::move(alive));
    if (!is_plait(parameter) || !parameter.is_leaf() || !is_plait(parameter.grad())) continue;
    at::Tensor gradient = parameter.grad();
    pairs.emplace_back(std::move(parameter), std::move(gradient));
  }
  return pairs;
}

// Shardings are chosen for what is on the host. So a weight that was computed before its first training step, as by
// its initialisation or an evaluation, goes back there.
void Engine::free_for_training(const at::Tensor& tensor) {
  if (!is_plait(tensor) || !tensor.requires_grad() || cell_of(tensor).has_trained || !base_of(tensor).is_leaf())
    return;
  Recorder recorder;
  Cell& cell = cell_of(tensor);
  if (in_backward() && !cell.parameter) return;  // a checkpoint's activation
  const LazyPtr value = cell.content().value;
  if (dry_run_ || cell.has_trained.exchange(true) || cell.content().annotation) return;
  if (!value || value->per_device || (value->host.defined() && !value->constraint && cell.written_in == 0)) return;
  // A step that another thread's failure drops is pending again.
  do {
    if (value->is_pending()) launch(value.get());
    runtime_.wait_for_all();
    raise_if_failed();
  } while (value->is_pending());
  value->rethrow_if_failed();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  cell.set_value(recorder.upload(value->host.defined() ? value->host : recorder.assemble(*value->buffer).clone()));
  // Otherwise it would count as updated in place, and keep the sharding that it had.
  trace_.forget_writes(cell);
  cell.written_in = 0;
}

}  // namespace plait
