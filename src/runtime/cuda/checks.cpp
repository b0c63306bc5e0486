// A kernel that meets a bad index asserts, and that ends every later use of the GPU in the process. So a check
// gives its readers a safe index instead, and notes the bad one for the step's commit.
#include "runtime/kernels/checks.h"

#include <bit>

#include "base/message.h"
#include "ir/ops.h"
#include "runtime/cuda/backend.h"
#include "runtime/cuda/body_printer.h"

namespace plait::cuda {
namespace {

constexpr const char* kText = R"cuda(
struct Arguments { const Element* from; Element* to; i64 count, least, greatest, ignored; i64* verdict; };
extern "C" __global__ void check_indices(const __grid_constant__ Arguments a) {
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < a.count; i += (i64)gridDim.x * blockDim.x) {
    const auto x = value_of(*reach(a.from + i));
    const bool is_good = (x >= a.least && x <= a.greatest) || x == a.ignored;
    *reach(a.to + i) = element_of<Element>(is_good ? x : (decltype(x))(a.least > 0 ? a.least : 0));
    if (!is_good) *reach(a.verdict) = 1, *reach(a.verdict + 1) = x == x ? (i64)x : 0;
  }
}
)cuda";

Kernel check_kernel(const Graph& program, const Node& node) {
  const Source source{"check_indices",
                      concat("typedef ", element_type(program.type(node.operands[0]).dtype), " Element;", kText)};
  return [source, range = CheckedRange(node)](Frame& frame) {
    auto& stream = static_cast<CudaStream&>(frame.stream);
    const at::Tensor given = distinct_elements(frame.operands[0]);
    const at::Tensor safe = stream.empty(given.sizes(), given.scalar_type());
    frame.results[0] = safe.expand(frame.result_shapes[0]);
    if (given.numel() == 0) return;
    stream.check(frame.node, [&](void* verdict) {
      stream.launch(stream.gpu().function(source), plain_blocks(given.numel()), kPlainThreads,
                    {std::bit_cast<int64_t>(given.data_ptr()), std::bit_cast<int64_t>(safe.data_ptr()),
                     given.numel(), range.least, range.greatest, range.ignored, std::bit_cast<int64_t>(verdict)});
    });
  };
}

}  // namespace

void add_check_kernels(KernelTable& table) { table[ops::kCheck] = check_kernel; }

}  // namespace plait::cuda
