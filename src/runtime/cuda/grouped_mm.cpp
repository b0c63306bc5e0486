// ATen's grouped matmul, on the cards where it reads its offsets on the GPU.
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/arange.h>

#include "runtime/cuda/backend.h"

namespace plait::cuda {
namespace {

using at::Tensor;

// 16 bytes.
constexpr int64_t kUnit = 8;

bool suits_the_kernel(const Frame& frame) {
  const int generation = static_cast<CudaStream&>(frame.stream).gpu().architecture() / 10;
  const Tensor& a = frame.operands[0];
  const Tensor& b = frame.operands[1];
  // The dimension that the offsets cut may have any size, if it is a's rows.
  const bool has_whole_units = b.size(-1) % kUnit == 0 && a.size(b.dim() == 3 ? 1 : 0) % kUnit == 0;
  return (generation == 9 || generation == 10) && a.scalar_type() == at::kBFloat16 &&
         frame.result_dtype() == at::kBFloat16 && a.dim() == 2 && has_whole_units && a.numel() > 0 &&
         b.numel() > 0 && frame.operands[2].numel() < 1024 && frame.operands[2].scalar_type() == at::kInt;
}

// Its matrices lie by rows or by columns, at multiples of 16 bytes. A copy lies by columns if `transposed`.
Tensor aligned(const Tensor& tensor, bool transposed, bool only_so) {
  const auto fits = [&](const Tensor& view) {
    return view.stride(-1) == 1 && view.stride(-2) >= view.size(-1) && view.stride(-2) % kUnit == 0 &&
           view.stride(0) % kUnit == 0 && view.storage_offset() % kUnit == 0;
  };
  const Tensor wanted = transposed ? tensor.mT() : tensor;
  if (fits(wanted) || (!only_so && fits(wanted.mT()))) return tensor;
  const Tensor copy = wanted.clone(at::MemoryFormat::Contiguous);
  return transposed ? copy.mT() : copy;
}

void grouped_mm(Frame& frame) {
  if (!suits_the_kernel(frame)) return grouped_mm_by_loop(frame);
  const bool cuts_depth = frame.operands[1].dim() == 2;
  Tensor a = frame.operands[0];
  Tensor b = frame.operands[1];
  const Tensor& all_ends = frame.operands[2];
  const Range own = frame.ranges(grouped_by(frame), 0)[0];
  const Tensor ends = all_ends.slice(0, own.start, own.stop).contiguous();
  // Of split experts, the first group that this device has also takes the rows before it, which must count for
  // nothing.
  Tensor foreign;
  if (own.size() < all_ends.numel()) {
    const Tensor rows = at::arange(a.size(cuts_depth ? 1 : 0), ends.options()).unsqueeze(1);
    foreign = rows.ge(ends[-1]);
    if (own.start > 0) foreign.logical_or_(rows.lt(all_ends[own.start - 1]));
  }
  if (foreign.defined() && cuts_depth)
    std::tie(a, b) = std::pair{a.mT().masked_fill(foreign, 0).mT(), b.masked_fill(foreign, 0)};
  // A group must start at a multiple of 16 bytes, so the dimension that is cut is not the innermost.
  frame.results[0] = at::_grouped_mm(aligned(a, cuts_depth, true), aligned(b, false, cuts_depth), ends);
  if (foreign.defined() && !cuts_depth) frame.results[0].masked_fill_(foreign, 0);
}

}  // namespace

void add_grouped_mm_kernels(KernelTable& table) {
  table["_grouped_mm"] = [](const Graph& program, const Node& node) {
    return Op(program, node).tensor("bias") ? Kernel() : grouped_mm;
  };
}

}  // namespace plait::cuda
