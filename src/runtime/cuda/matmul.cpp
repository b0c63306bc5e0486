// The two parts of a ragged matmul. The fast kernels also need each row to start at a whole unit, so the result's
// rows are padded, and so are those of what fused kernels make of it (see walk.cpp).
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "ir/ops.h"
#include "runtime/cuda/backend.h"

namespace plait::cuda {
namespace {

Kernel part_of_matmul(const Graph& program, const Node& node) {
  const Op op(program, node);
  return [is_rest = node.is(ops::kMmRest), dim = op.integer("dim"), unit = op.integer("unit")](Frame& frame) {
    const Shape& shape = frame.result_shapes[0];
    frame.results[0] = is_rest
                           ? frame.named("out")
                           : frame.stream.empty(shape, {ceil_div(shape[1], unit) * unit, 1}, frame.result_dtype());
    // `dims` are those of the matmul that the matrix has.
    const auto part = [&](const at::Tensor& matrix, std::array<int64_t, 2> dims) {
      const int64_t own = dims[0] == dim ? 0 : 1;
      const int64_t bulk = matrix.size(own) / unit * unit;
      return dims[own] != dim ? matrix : is_rest ? matrix.slice(own, bulk) : matrix.slice(own, 0, bulk);
    };
    const at::Tensor a = part(frame.named("mat1"), {0, 2});
    const at::Tensor b = part(frame.named("mat2"), {2, 1});
    at::Tensor out = part(frame.results[0], {0, 1});
    if (const at::Tensor bias = frame.named("bias"); bias.defined()) {
      at::addmm_out(out, part(bias.expand(shape), {0, 1}), a, b);
    } else if (is_rest && dim == 2) {
      at::addmm_out(out, out, a, b, out.scalar_type());
    } else {
      out.dtype() == a.dtype() ? at::mm_out(out, a, b) : at::mm_out(out, a, b, out.scalar_type());
    }
  };
}

void add_matmul(Frame& frame) {
  const at::Tensor& sum = frame.results[0] = frame.operands[0];
  const at::Tensor& b = frame.operands[2];
  const int64_t rows = sum.size(0);
  const int64_t bulk = rows / kCuda.matmul_unit * kCuda.matmul_unit;
  for (const Range part : {Range{0, bulk}, Range{bulk, rows}}) {
    if (part.size() == 0) continue;
    at::Tensor out = sum.slice(0, part.start, part.stop);
    const at::Tensor a = frame.operands[1].slice(0, part.start, part.stop);
    out.dtype() == a.dtype() ? at::addmm_out(out, out, a, b) : at::addmm_out(out, out, a, b, out.scalar_type());
  }
}

}  // namespace

void add_matmul_kernels(KernelTable& table) {
  table[ops::kMmBulk] = table[ops::kMmRest] = part_of_matmul;
  table[ops::kAddMatmul] = always(add_matmul);
  table["mm"] = table["bmm"] = wide_matmul;
}

}  // namespace plait::cuda
