// Ops on sizes, strides and storages. None reads an element.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

#include "device/record/recorder.h"
#include "device/torch/ops/ops.h"
#include "device/torch/random_streams.h"
#include "ir/view.h"

namespace plait {
namespace {

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                         std::optional<bool> /*pin_memory*/) {
  Engine::get();  // refuses a forked child
  TORCH_CHECK_NOT_IMPLEMENTED(layout.value_or(c10::kStrided) == c10::kStrided, "plait has no sparse tensors.");
  TORCH_CHECK_VALUE(!device || device->index() <= 0, "plait has one PyTorch device, plait:0, which stands for all ",
                    "the devices of the mesh, but got ", *device, ". Use plait.device().");
  return new_empty_tensor(sizes, strides, c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                 std::optional<c10::Device> device, std::optional<bool> pin_memory,
                 std::optional<c10::MemoryFormat> format) {
  const Shape strides = format.value_or(c10::MemoryFormat::Contiguous) == c10::MemoryFormat::Contiguous
                            ? contiguous_strides(sizes.vec())
                            : at::detail::empty_meta(sizes, at::kByte, format).strides().vec();
  return empty_strided(sizes, strides, dtype, layout, device, pin_memory);
}

// PyTorch's own kernel makes the tensor. Random numbers that later fill it vary as its model does.
void make_like(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::IValue model =
      Variation::is_in_use ? torch::jit::peek(*stack, 0, op.schema().arguments().size()) : c10::IValue();
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  if (!model.isTensor() || !is_plait(model.toTensor()) || !is_plait(stack->back().toTensor())) return;
  const Recorder lock;
  cell_of(stack->back().toTensor()).made_like = shards_behind(model.toTensor());
}

void make_room(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size(),
                                                        tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) Recorder().resize(tensor.storage(), bytes);
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  if (self.sizes() != sizes) self.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(self);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the op's signature
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                        c10::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides, /*check_offset_in_bounds=*/false);
  const Shape given = strides.empty() ? contiguous_strides(sizes.vec()) : strides.vec();
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, given, offset);
  make_room(self);
  return self;
}

at::Tensor& set_whole_storage(at::Tensor& self, c10::Storage storage) {
  const auto length = static_cast<int64_t>(storage.nbytes()) / self.element_size();
  return set_storage(self, std::move(storage), 0, {length}, {});
}

at::Tensor& set_nothing(at::Tensor& self) { return set_whole_storage(self, self.new_empty({0}).storage()); }

at::Tensor& set_tensor(at::Tensor& self, const at::Tensor& source) {
  return set_storage(self, source.storage(), source.storage_offset(), source.sizes().vec(), source.strides().vec());
}

// With this, Module.to keeps each Parameter object, and so keeps tied weights tied.
bool can_take_data_of(const at::Tensor& self, const at::Tensor& other) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || is_plait(tensor)) && tensor.layout() == c10::kStrided && !tensor.is_quantized() &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  if (!is_plain(self) || !is_plain(other)) return false;
  // PyTorch asks this just before `self.data = other`, as in `model.bfloat16()`, and tells us nothing afterwards.
  if (is_plait(self) && is_plait(other) && self.sizes() == other.sizes()) {
    Recorder recorder;
    const ConstraintPtr annotation = Recorder::annotation_of(self);
    if (annotation && !Recorder::annotation_of(other))
      recorder.annotate(other, annotation, cell_of(self).parameter);
  }
  return true;
}

}  // namespace

void add_storage_ops(OpRegistry& registry) {
  registry.add("empty.memory_format", empty);
  registry.add("empty_strided", empty_strided);
  for (const char* op : {"empty_like", "new_empty"})
    registry.add(op, torch::CppFunction::makeFromBoxedFunction<&make_like>());
  registry.add("resize_", resize);
  registry.add("set_", set_nothing);
  registry.add("set_.source_Storage", set_whole_storage);
  registry.add("set_.source_Storage_storage_offset", set_storage);
  registry.add("set_.source_Tensor", set_tensor);
  registry.add("is_set_to", at::native::is_set_to);
  registry.add("_has_compatible_shallow_copy_type", can_take_data_of);
  registry.add("record_stream", [](at::Tensor& /*self*/, c10::Stream /*stream*/) {});

  registry.add("as_strided", at::native::as_strided_tensorimpl);
  registry.add("view", at::native::view);
  registry.add("_reshape_alias", at::native::_reshape_alias);
  registry.add("unfold", at::native::unfold);
  registry.add("view_as_real", at::native::view_as_real);
  registry.add("view_as_complex", at::native::view_as_complex);
}

}  // namespace plait
