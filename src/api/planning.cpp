#include "api/planning.h"

#include "device/record/recorder.h"

namespace plait {

void begin_dry_run() { Engine::get().begin_dry_run(); }
void enter_module(const std::string& name) { Engine::get().enter_module(name); }
std::vector<PlannedProgram> end_dry_run() { return Engine::get().end_dry_run(); }

std::vector<const Value*> inputs_for(const PlannedProgram& planned, const std::vector<at::Tensor>& tensors) {
  std::unordered_map<const Lazy*, const Value*> inputs;
  for (size_t i = 0; i < planned.inputs.size(); ++i)
    inputs[planned.inputs[i].get()] = &planned.program.values[planned.program.inputs[i]];
  std::vector<const Value*> found;
  const Recorder lock;
  for (const at::Tensor& tensor : tensors)
    found.push_back(is_plait(tensor) ? inputs[cell_of(tensor).content().value.get()] : nullptr);
  return found;
}

int64_t resident_bytes(const PlannedProgram& planned) {
  int64_t bytes = 0;
  for (size_t i = 0; i < planned.inputs.size(); ++i) {
    const Value& input = planned.program.values[planned.program.inputs[i]];
    if (planned.inputs[i]->buffer && !planned.inputs[i]->buffer->on_host && input.sharding.stage.has(0))
      bytes += local_bytes(input);
  }
  return bytes;
}

void begin_trace() { Engine::get().exchange_profile(std::make_shared<Profile>()); }
std::shared_ptr<Profile> end_trace() { return Engine::get().exchange_profile(nullptr); }

void use_automatic_sharding(const Mesh& mesh, const Cluster& cluster) {
  AutoSharding options{{}, cluster};
  for (int64_t a = 0; a < std::ssize(mesh.shape()); ++a) {
    if (mesh.shape()[a] > 1) options.axes.push_back(mesh.axes({a}, "use_spmd"));
  }
  Engine::get().choose_shardings(std::move(options));
}

}  // namespace plait
