// Autocast follows ATen's lists for accelerators.
#undef AT_PER_OPERATOR_HEADERS
#include <ATen/Operators.h>
#include <ATen/autocast_mode.h>

#include "device/torch/ops/ops.h"

namespace plait {
namespace {

// ATen's lists leave this matmul out, but a GPU has a kernel for it only in bfloat16, with rows of whole 16 bytes.
// The result has the dtype that it would have had, which a model's later ops may need.
at::Tensor grouped_mm(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& ends,
                      const std::optional<at::Tensor>& bias, std::optional<c10::ScalarType> dtype) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const bool narrows = at::autocast::get_autocast_dtype(c10::kPrivateUse1) == at::kBFloat16 &&
                       a.scalar_type() == at::kFloat && b.scalar_type() == at::kFloat && !bias && !dtype &&
                       a.dim() == 2 && b.dim() == 3 && b.size(1) % 8 == 0 && b.size(2) % 8 == 0;
  if (!narrows) return at::_ops::_grouped_mm::call(a, b, ends, bias, dtype);
  const auto narrow = [](const at::Tensor& x) {
    return at::autocast::cached_cast(at::kBFloat16, x, c10::kPrivateUse1);
  };
  return at::_ops::_grouped_mm::call(narrow(a), narrow(b), ends, bias, dtype).to(at::kFloat);
}

}  // namespace

void add_autocast_ops(torch::Library& library) {
  // ATen's macros expect these names.
  using namespace at;  // NOLINT(google-build-using-namespace)
  torch::Library& m = library;
#define PLAIT_LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define PLAIT_FP32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define PLAIT_FP32_DTYPE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define PLAIT_PROMOTE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(PLAIT_LOWER)
  AT_FORALL_FP32(PLAIT_FP32)
  AT_FORALL_FP32_SET_OPT_DTYPE(PLAIT_FP32_DTYPE)
  AT_FORALL_PROMOTE(PLAIT_PROMOTE)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  PLAIT_FP32(binary_cross_entropy)
  library.impl("_grouped_mm", grouped_mm);
}

}  // namespace plait
