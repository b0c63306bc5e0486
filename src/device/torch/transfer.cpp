#include "device/torch/transfer.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "device/record/recorder.h"

namespace plait {
namespace {

// Up to this size, assembling a whole storage on the host is cheaper than compiling a program to take a part of it.
constexpr size_t kSmallStorageBytes = 4 << 20;

// What is done on the host here is plait's own business, and must not reach autograd or a Python mode.
struct HostScope {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_python{c10::python_ks};
};

void download(const at::Tensor& target, const at::Tensor& source) {
  if (const std::optional<bool> decided = Engine::get().decide_on_host(source))
    return static_cast<void>(target.fill_(*decided));
  // One process must be able to read without the others, so there it cannot run a program for that.
  const bool alone = Engine::get().peers() == nullptr;
  if (!alone) Recorder().introduce_to_peers(source);
  if (alone && source.storage().nbytes() > std::max(kSmallStorageBytes, 4 * source.nbytes())) {
    at::Tensor part;
    {
      Recorder recorder;
      const LazyPtr& stored = cell_of(source).content().value;
      if (stored && !stored->host.defined())
        part = new_tensor(contiguous_layout(type_of(source)), recorder.read(source));
    }
    if (part.defined()) return download(target, part);
  }
  // The target is a user's, so it is written only after the mutex is let go.
  at::Tensor seen;
  while (!seen.defined()) {
    Engine::get().materialize(source);
    Recorder recorder;
    const Content& content = cell_of(source).content();
    if (!content.value) {
      seen = at::Tensor(at::detail::empty_cpu({}, source.scalar_type())).zero_();
    } else if (!content.value->is_pending()) {
      TORCH_CHECK_VALUE(!content.value->per_device,
                        "plait: a per-device tensor has a different value on each device, so it cannot be read. "
                        "Return it from shard_map, or look at it with plait.local_shards.");
      const Lazy& value = *content.value;
      seen = view_on_host(value.buffer ? recorder.assemble(*value.buffer) : value.host, *content.layout, source);
    }
  }
  if (source.is_conj()) seen = seen.conj();
  if (source.is_neg()) seen = seen._neg_view();
  target.copy_(seen);
}

bool is_raw_storage(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kByte && tensor.dim() == 1 && covering_layout(tensor);
}

// deepcopy copies a storage as bytes. The copy gets the typed value, and the annotation with it.
bool share_storage(const at::Tensor& target, const at::Tensor& source) {
  if (!is_raw_storage(target) || !is_raw_storage(source) || target.numel() != source.numel()) return false;
  Cell& to = cell_of(target);
  const Cell& from = cell_of(source);
  if (to.content().value || to.content().layout) return false;
  to.set(from.content());
  to.parameter = from.parameter;
  return true;
}

}  // namespace

at::Tensor snapshot(const at::Tensor& tensor) {
  const HostScope scope;
  return at::Tensor(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type())).copy_(tensor);
}

void copy(const at::Tensor& target, const at::Tensor& source) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  TORCH_CHECK(at::is_expandable_to(source.sizes(), target.sizes()), "output with shape ", target.sizes(),
              " doesn't match the broadcast shape ", at::infer_size(source.sizes(), target.sizes()));
  TORCH_CHECK_NOT_IMPLEMENTED(source.layout() == c10::kStrided, "plait has no sparse tensors. Use to_dense().");
  if (target.numel() == 0 || target.is_meta()) return;
  const HostScope scope;
  if (!is_plait(target)) return download(target, source);

  // A loader's thread, which only fills new tensors, must never be the one to flush.
  if (cell_of(target).content().value) Engine::get().flush_if_due({});
  const at::Tensor uploaded =
      is_plait(source) ? at::Tensor() : at::Tensor(at::detail::empty_cpu(source.sizes(), target.scalar_type()));
  if (uploaded.defined()) uploaded.copy_(source);
  const bool zeros = source._is_zerotensor();
  Recorder recorder;
  if (uploaded.defined()) {
    recorder.write(target, recorder.upload(uploaded.expand(target.sizes())));
  } else if (zeros) {
    recorder.write(target, recorder.full(type_of(target), 0));
  } else if (!share_storage(target, source)) {
    recorder.write(target, recorder.conform(recorder.read(source), type_of(target)));
  }
}

}  // namespace plait
