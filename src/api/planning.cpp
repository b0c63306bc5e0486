#include "api/planning.h"

#include "device/recorder.h"

namespace plait {

void begin_rehearsal() { Engine::get().begin_rehearsal(); }
void enter_module(const std::string& name) { Engine::get().enter_module(name); }
std::vector<RehearsedProgram> end_rehearsal() { return Engine::get().end_rehearsal(); }

std::vector<const Value*> inputs_for(const RehearsedProgram& rehearsed, const std::vector<at::Tensor>& tensors) {
  std::unordered_map<const Lazy*, const Value*> inputs;
  for (size_t i = 0; i < rehearsed.inputs.size(); ++i)
    inputs[rehearsed.inputs[i].get()] = &rehearsed.program.values[rehearsed.program.inputs[i]];
  std::vector<const Value*> found;
  const Recorder lock;
  for (const at::Tensor& tensor : tensors)
    found.push_back(is_plait(tensor) ? inputs[cell_of(tensor).content().value.get()] : nullptr);
  return found;
}

int64_t resident_bytes(const RehearsedProgram& rehearsed) {
  int64_t bytes = 0;
  for (size_t i = 0; i < rehearsed.inputs.size(); ++i) {
    const Value& input = rehearsed.program.values[rehearsed.program.inputs[i]];
    if (rehearsed.inputs[i]->buffer && input.sharding.stage.has(0)) bytes += local_bytes(input);
  }
  return bytes;
}

void begin_trace() { Engine::get().exchange_trace(std::make_shared<Trace>()); }
std::shared_ptr<Trace> end_trace() { return Engine::get().exchange_trace(nullptr); }

void use_automatic_sharding(const Mesh& mesh, const Cluster& cluster) {
  AutoSharding options{{}, cluster};
  for (int64_t a = 0; a < std::ssize(mesh.shape()); ++a) {
    if (mesh.shape()[a] > 1) options.axes.push_back(mesh.axes({a}, "use_spmd"));
  }
  Engine::get().choose_shardings(std::move(options));
}

}  // namespace plait
