// torch.distributed's collectives on the device's tensors. They run on the host, with the group's CPU back end, and
// have finished when they return.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/launch/engine.h"
#include "device/torch/ops/ops.h"
#include "device/torch/transfer.h"
#include "runtime/threads.h"

namespace plait {
namespace {

struct Staged {
  at::Tensor own;
  at::Tensor on_host;
  // c10d's schemas do not say which arguments are written to.
  at::Tensor before;
};

using Visit = c10::function_ref<at::Tensor(const at::Tensor&)>;

c10::IValue map_tensors(const c10::IValue& value, Visit visit) {
  if (value.isTensor()) return visit(value.toTensor());
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), visit));
  return list;
}

template <typename Class>
c10::intrusive_ptr<Class> find_object(c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isCustomClass() && *value.type() == *c10::getCustomClassType<c10::intrusive_ptr<Class>>())
      return value.toCustomClass<Class>();
  }
  return nullptr;
}

bool has_same_bytes(const at::Tensor& a, const at::Tensor& b) {
  return a.nbytes() == 0 || std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
}

void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  const bool is_between_two = name == "c10d::send" || name.starts_with("c10d::recv");
  const size_t count = op.schema().arguments().size();
  const auto group = find_object<c10d::ProcessGroup>(torch::jit::last(*stack, count));
  if (!is_between_two && is_main_thread() && !in_forked_child() && group &&
      group->getSize() == Engine::get().topology().process_count)
    Engine::get().without_gil([&] { Engine::get().meet_at_collective(name); });

  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (!keys.has(c10::DispatchKey::PrivateUse1)) return op.redispatchBoxed(keys, stack);
  TORCH_CHECK_NOT_IMPLEMENTED(!is_between_two, "plait: ", name,
                              " takes no tensor of the device. Give it a CPU tensor.");
  std::vector<Staged> staged;
  for (size_t i = 0; i < count; ++i) {
    c10::IValue& argument = torch::jit::peek(*stack, i, count);
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      if (!is_plait(tensor)) return tensor;
      const at::Tensor copy = snapshot(tensor);
      return staged.emplace_back(tensor, copy, copy.clone()).on_host;
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  if (const auto work = find_object<c10d::Work>(torch::jit::last(*stack, op.schema().returns().size())))
    Engine::get().without_gil([&] { work->wait(); });
  for (const auto& [own, on_host, before] : staged) {
    if (!has_same_bytes(on_host, before)) plait::copy(own, on_host);
  }
}

}  // namespace

void add_collectives(torch::Library& library) {
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && name.name.starts_with("c10d::") && op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1))
      library.impl(name.name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

}  // namespace plait
