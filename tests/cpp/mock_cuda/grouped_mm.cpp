// CUDA's grouped matmul. It is one kernel in bfloat16 on sm_90 and sm_100, and otherwise a loop on the host.
#include "install.h"
#include "settings.h"
#include "tensors.h"

namespace mock {
namespace {

using at::Tensor;

constexpr const char* kName = "_grouped_mm";
constexpr int64_t kMaxGroups = 1023;

// The dimension, -1 or -2, whose stride is 1.
int64_t inner_dim(const Tensor& matrices) {
  TORCH_CHECK(matrices.dim() == 2 || matrices.dim() == 3, "an operand has to be 2 or 3d");
  const auto is_inner = [&](int64_t dim) {
    return matrices.stride(dim) == 1 && matrices.stride(-3 - dim) >= std::max<int64_t>(matrices.size(dim), 1);
  };
  const int64_t inner = is_inner(-2) ? -2 : -1;
  const int64_t unit = 16 / matrices.element_size();
  TORCH_CHECK(is_inner(inner), "Invalid strides ", matrices.strides(), " for sizes ", matrices.sizes());
  TORCH_CHECK(starts_at_16_bytes(matrices), "expected data_ptr to be aligned to 16 bytes");
  TORCH_CHECK(matrices.stride(-3 - inner) % unit == 0 && (matrices.dim() == 2 || matrices.stride(0) % unit == 0),
              "strides should be multiple of 16 bytes");
  return inner;
}

// Its rows are padded to 16 bytes.
Tensor new_result(const Tensor& a, const Tensor& b, int64_t groups) {
  const int64_t unit = 16 / a.element_size();
  const int64_t rows = a.size(-2);
  const int64_t pitch = (b.size(-1) + unit - 1) / unit * unit;
  if (a.dim() != b.dim()) return at::empty_strided({rows, b.size(-1)}, {pitch, 1}, a.options());
  return at::empty_strided({groups, rows, b.size(-1)}, {rows * pitch, pitch, 1}, a.options());
}

// Whatever lies past the last offset is not written.
Tensor grouped_mm(const Tensor& a, const Tensor& b, const std::optional<Tensor>& offsets,
                  const std::optional<Tensor>& bias, std::optional<c10::ScalarType> result_dtype) {
  const c10::ScalarType dtype = a.scalar_type();
  const int64_t a_inner = inner_dim(a);
  const int64_t b_inner = inner_dim(b);
  const bool cuts_a = a.dim() == 2;
  const bool cuts_b = b.dim() == 2;
  TORCH_CHECK(dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kFloat,
              "Expected a Float32, BFloat16 or Float16 matrix");
  TORCH_CHECK(b.scalar_type() == dtype && result_dtype.value_or(dtype) == dtype, "the dtypes must match");
  TORCH_CHECK(!bias, "Bias not supported yet");
  TORCH_CHECK((cuts_a && cuts_b) || a.size(-1) == b.size(-2), "the contraction dimensions must match");
  TORCH_CHECK(offsets.has_value() == (cuts_a || cuts_b), "there must be offsets if and only if an operand is 2d");
  TORCH_CHECK(!offsets || (offsets->dim() == 1 && offsets->scalar_type() == at::kInt),
              "Offsets have to be 1D and int32");
  const int64_t groups = offsets ? offsets->size(0) : a.size(0);
  TORCH_CHECK((cuts_a || a.size(0) == groups) && (cuts_b || b.size(0) == groups),
              "matrix batch sizes have to match");

  const bool is_one_kernel =
      dtype == at::kBFloat16 && (settings.architecture / 10 == 9 || settings.architecture / 10 == 10);
  TORCH_CHECK(!is_one_kernel || groups <= kMaxGroups, "Can't process more than 1024 groups");
  if (is_one_kernel && offsets && !offsets->is_contiguous())
    fail("_grouped_mm reads its offsets as if they were contiguous");
  const c10::Device gpu = a.device();
  const Tensor ends = read(offsets.value_or(Tensor()), gpu, kName);
  if (!is_one_kernel && offsets) host_waits(timeline.now(stream_on(gpu)), kName);
  for (int64_t i = 0; i < (is_one_kernel || !offsets ? 1 : groups); ++i) journal.add(Launch{kName});

  Tensor result = new_result(a, b, groups);
  const Tensor left = read(a, gpu, kName).to(at::kFloat);
  const Tensor right = read(b, gpu, kName).to(at::kFloat);
  if (!offsets) return written(result, left.bmm(right));
  const Tensor out = opened(result, stream_on(gpu), true, kName);
  const int64_t a_cut = cuts_b ? -1 : -2;
  const int64_t b_cut = cuts_a ? -2 : -1;
  const bool cuts_inner = (cuts_a && a_cut == a_inner) || (cuts_b && b_cut == b_inner) || !cuts_a;
  for (int64_t group = 0, start = 0; group < groups; ++group) {
    const int64_t end = ends[group].item<int>();
    if (is_one_kernel && (end < start || end > (cuts_a ? a.size(a_cut) : b.size(b_cut))))
      fail("device-side assert in _grouped_mm: an offset is out of order or out of bounds");
    if (is_one_kernel && cuts_inner && start * a.element_size() % 16 != 0)
      fail("device-side assert in _grouped_mm: a group does not start at a multiple of 16 bytes");
    const Tensor product = (cuts_a ? left.slice(a_cut, start, end) : left[group])
                               .mm(cuts_b ? right.slice(b_cut, start, end) : right[group]);
    (cuts_a == cuts_b ? out[group] : out.slice(cuts_a ? 0 : 1, start, end)).copy_(product);
    start = end;
  }
  return result;
}

}  // namespace

void install_grouped_mm(torch::Library& ops) { ops.impl(kName, grouped_mm); }

}  // namespace mock
