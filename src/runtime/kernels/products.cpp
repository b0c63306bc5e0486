#include "runtime/kernel.h"

namespace plait {
namespace {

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
  int64_t start = 0;
  for (int64_t group = 0; group < ends.size(0); ++group) {
    const auto end = ends[group].item<int64_t>();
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
  table["_grouped_mm"] = [](const Graph& program, const Node& node) {
    return Op(program, node).tensor("bias") ? Kernel() : grouped_mm;
  };
}

}  // namespace plait
