// Ops that replace a tensor's elements without reading them, and those that move elements between devices.
#include <ATen/Dispatch.h>
#include <ATen/ScalarOps.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_local_scalar_dense.h>
#include <ATen/ops/empty_like.h>

#include "device/record/recorder.h"
#include "device/torch/ops/ops.h"
#include "device/torch/transfer.h"
#include "ir/ops.h"

namespace plait {
namespace {

at::Tensor& copy_into(at::Tensor& self, const at::Tensor& source, bool /*non_blocking*/) {
  if (!self.is_same(source)) copy(self, source);
  return self;
}

at::Tensor copy_and_resize(const at::Tensor& source, const at::Tensor& target) {
  copy(target.resize_(source.sizes()), source);
  return target;
}

at::Tensor clone(const at::Tensor& self, std::optional<c10::MemoryFormat> format) {
  at::Tensor result = at::empty_like(self, self.options(), format.value_or(c10::MemoryFormat::Preserve));
  copy(result, self);
  Recorder recorder;
  if (const ConstraintPtr annotation = Recorder::annotation_of(self)) {
    recorder.annotate(result, annotation, cell_of(self).parameter);
  }
  return result;
}

c10::Scalar item(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  return at::_local_scalar_dense(snapshot(self));
}

at::Tensor& fill(at::Tensor& self, const c10::Scalar& value) {
  // Refuses now a value that the dtype cannot hold.
  if (!value.isIntegral(true) || !value.equal(0))
    at::detail::scalar_tensor_static(value, self.scalar_type(), at::kCPU);
  Engine::get().flush_if_due({});
  Recorder recorder;
  recorder.write_distinct(self, recorder.full(distinct_type_of(self), value));
  return self;
}

at::Tensor& fill_from_tensor(at::Tensor& self, const at::Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ", value.dim(),
              " dimensions.");
  if (!is_plait(value) || !is_plait(self)) return self.fill_(value.item());
  Recorder recorder;
  recorder.write_distinct(self, recorder.conform(recorder.read(value), distinct_type_of(self)));
  return self;
}

at::Tensor& zero(at::Tensor& self) { return fill(self, 0); }

at::Tensor& arange(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step, at::Tensor& out) {
  const int64_t length = AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, out.scalar_type(), "arange", [&] {
    return at::native::compute_arange_size<scalar_t>(start, end, step);
  });
  if (out.numel() != length) at::native::resize_output(out, {length});
  const at::Tensor line = out.dim() == 1 ? out : out.view({length});
  const auto make = [](Signature&) { return Call{ops::kArange, {{"start", Lifted{0}}, {"step", Lifted{1}}}}; };
  Recorder recorder;
  recorder.write(line, recorder.apply(recorder.signatures().own(ops::kArange, {}, type_of(line), {}, make), {},
                                      {start, step}));
  return out;
}

}  // namespace

void add_content_ops(OpRegistry& registry) {
  registry.add("copy_", copy_into);
  registry.add("_copy_from_and_resize", copy_and_resize);
  registry.add("clone", clone);
  registry.add("_local_scalar_dense", item);
  registry.add("fill_.Scalar", fill);
  registry.add("fill_.Tensor", fill_from_tensor);
  registry.add("zero_", zero);
  registry.add("arange.start_out", arange);
}

}  // namespace plait
