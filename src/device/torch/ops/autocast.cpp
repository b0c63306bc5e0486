// Autocast follows ATen's lists for accelerators.
#undef AT_PER_OPERATOR_HEADERS
#include <ATen/Operators.h>
#include <ATen/autocast_mode.h>

#include "device/torch/ops/ops.h"

namespace plait {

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
}

}  // namespace plait
