// Group by group, which needs the offsets on the host. ATen's kernel wants strides that are multiples of 16 bytes,
// which an uneven shard does not have.
#include "runtime/backend.h"
#include "runtime/kernel.h"

namespace plait {

const Value& grouped_by(const Frame& frame) {
  return frame.operands[0].dim() == 3   ? frame.operand_value(0)
         : frame.operands[1].dim() == 3 ? frame.operand_value(1)
                                        : frame.result_value();
}

void grouped_mm_by_loop(Frame& frame) {
  const at::Tensor& a = frame.operands[0];
  const at::Tensor& b = frame.operands[1];
  const bool is_wide = frame.result_dtype() != a.scalar_type();
  const auto multiply = [&](const at::Tensor& out, const at::Tensor& left, const at::Tensor& right) {
    is_wide ? out.copy_(frame.backend.multiply_wide(left, right)) : out.addmm_(left, right, /*beta=*/0);
  };
  if (a.dim() == 3 && b.dim() == 3) {
    frame.results[0] = is_wide ? frame.backend.multiply_wide(a, b) : a.bmm(b);
    return;
  }
  const at::Tensor& result = frame.results[0] = frame.new_result().zero_();
  const at::Tensor ends = frame.operands[2].to(at::kCPU, at::kLong);
  const Value& by_group = grouped_by(frame);
  if (by_group.type.shape[0] == 0) return;
  const Range own = frame.ranges(by_group, 0)[0];
  int64_t start = own.start == 0 ? 0 : ends[own.start - 1].item<int64_t>();
  for (int64_t group = 0; group < own.size(); ++group) {
    const auto end = ends[own.start + group].item<int64_t>();
    if (b.dim() == 3) {
      multiply(result.slice(0, start, end), a.slice(0, start, end), b[group]);
    } else if (a.dim() == 3) {
      multiply(result.slice(1, start, end), a[group], b.slice(1, start, end));
    } else {
      multiply(result[group], a.slice(1, start, end), b.slice(0, start, end));
    }
    start = end;
  }
}

void add_grouped_mm_kernels(KernelTable& table) {
  table["_grouped_mm"] = [](const Graph& program, const Node& node) {
    return Op(program, node).tensor("bias") ? Kernel() : grouped_mm_by_loop;
  };
}

}  // namespace plait
