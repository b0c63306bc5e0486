#include <ATen/Parallel.h>

#include "runtime/kernel.h"
#include "runtime/vector/matrices.h"

namespace plait {
namespace {

// Up to this many multiply-adds, the way to MKL's kernel takes a good part of its time.
constexpr int64_t kSmallProduct = 1 << 20;

// MKL is slower on AMD's processors than on Intel's, where plait's kernel has not been measured against it.
bool beats_mkl() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && at::get_num_threads() == 1;
#else
  return false;
#endif
}

Matrix matrix_of(const at::Tensor& t) {
  return {static_cast<float*>(t.data_ptr()), t.sizes()[0], t.sizes()[1], t.strides()[0], t.strides()[1]};
}

Kernel mm(const Graph& program, const Node& node) {
  const auto is_float = [&](ValueId id) { return program.type(id).dtype == DType::float32; };
  if (!node.is("aten::mm") || !std::ranges::all_of(node.operands, is_float) || matrix_kernels() == nullptr)
    return {};
  return [general = aten_kernel(node)](Frame& frame) {
    const at::Tensor& a = frame.operands[0];
    const at::Tensor& b = frame.operands[1];
    // Packing a panel does not pay for a few rows or columns.
    const bool suits = a.is_cpu() && a.size(0) >= 12 && a.size(1) > 0 && b.size(1) >= 16;
    if (!suits || (a.numel() * b.size(1) > kSmallProduct && !beats_mkl())) return general(frame);
    frame.results[0] = frame.new_result();
    matrix_kernels()->multiply(matrix_of(a), matrix_of(b), matrix_of(frame.results[0]), this_threads_scratch);
  };
}

// ATen's kernel wants strides that are multiples of 16 bytes, which an uneven shard does not have.
void grouped_mm(Frame& frame) {
  const at::Tensor& a = frame.operands[0];
  const at::Tensor& b = frame.operands[1];
  if (a.dim() == 3 && b.dim() == 3) {
    frame.results[0] = a.bmm(b);
    return;
  }
  const at::Tensor& result = frame.results[0] = frame.new_result().zero_();
  const at::Tensor ends = frame.operands[2].to(at::kCPU, at::kLong);
  const Value& by_group = a.dim() == 3   ? frame.operand_value(0)
                          : b.dim() == 3 ? frame.operand_value(1)
                                         : frame.result_value();
  if (by_group.type.shape[0] == 0) return;
  const Range own = frame.ranges(by_group, 0)[0];
  int64_t start = own.start == 0 ? 0 : ends[own.start - 1].item<int64_t>();
  for (int64_t group = 0; group < own.size(); ++group) {
    const auto end = ends[own.start + group].item<int64_t>();
    if (b.dim() == 3) {
      result.slice(0, start, end).addmm_(a.slice(0, start, end), b[group]);
    } else if (a.dim() == 3) {
      result.slice(1, start, end).addmm_(a[group], b.slice(1, start, end));
    } else {
      result[group].addmm_(a.slice(1, start, end), b.slice(0, start, end));
    }
    start = end;
  }
}

}  // namespace

void add_product_kernels(KernelTable& table) {
  table["mm"] = mm;
  table["_grouped_mm"] = [](const Graph& program, const Node& node) {
    return Op(program, node).tensor("bias") ? Kernel() : grouped_mm;
  };
}

}  // namespace plait
