#include "runtime/cpu/matmul.h"

#include <ATen/Parallel.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/ones.h>

#include <future>

#include "ir/ops.h"
#include "runtime/cpu/backend.h"
#include "runtime/cpu/vector/matrices.h"
#include "runtime/threads.h"

namespace plait {
namespace {

// Up to this many multiply-adds, the way to MKL's kernel takes a good part of its time.
constexpr int64_t kSmallMatmul = 1 << 20;

// MKL is slower on AMD's processors than on Intel's, where plait's kernel has not been measured against it.
bool beats_mkl() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && at::get_num_threads() == 1;
#else
  return false;
#endif
}

// Of float32 matrices, or of batches of them.
bool suits_own_matmul(const at::Tensor& a, const at::Tensor& b) {
  if (matrix_kernels() == nullptr) return false;
  // Packing a panel does not pay for a few rows or columns.
  const bool fills_tiles = a.size(-2) >= 12 && a.size(-1) > 0 && b.size(-1) >= 16;
  return fills_tiles && (a.numel() * b.size(-1) <= kSmallMatmul || beats_mkl());
}

void own_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& result, bool adds) {
  for (int64_t batch = 0; batch < (a.dim() == 3 ? a.size(0) : 1); ++batch) {
    const auto matrix = [&](const at::Tensor& t) -> Matrix {
      return {static_cast<float*>(t.data_ptr()) + batch * t.stride(0), t.size(-2), t.size(-1), t.stride(-2),
              t.stride(-1)};
    };
    matrix_kernels()->multiply(matrix(a), matrix(b), matrix(result), adds, this_threads_scratch);
  }
}

// Of 16-bit matrices, in float32. A part of the depth at a time, so that no operand is copied whole.
void multiply_in_parts(const at::Tensor& a, const at::Tensor& b, const at::Tensor& result, bool adds) {
  const int64_t depth = a.size(-1);
  // Each part passes over the result, so there are fewer where that is large beside the operands.
  const int64_t parts =
      std::clamp<int64_t>(2 * (a.numel() + b.numel()) / std::max<int64_t>(result.numel(), 1), 1, 16);
  const int64_t step = std::max<int64_t>(64, ceil_div(depth, parts));
  for (int64_t start = 0; start == 0 || start < depth; start += step) {
    const at::Tensor left = a.slice(-1, start, start + step).to(at::kFloat);
    const at::Tensor right = b.slice(-2, start, start + step).to(at::kFloat);
    const int beta = adds || start > 0 ? 1 : 0;
    if (suits_own_matmul(left, right)) {
      own_matmul(left, right, result, beta == 1);
    } else {
      a.dim() == 3 ? result.baddbmm_(left, right, beta) : result.addmm_(left, right, beta);
    }
  }
}

void add_matmul(Frame& frame) {
  const at::Tensor& sum = frame.results[0] = frame.operands[0];
  const at::Tensor& a = frame.operands[1];
  const at::Tensor& b = frame.operands[2];
  if (a.dtype() != sum.dtype()) return multiply_in_parts(a, b, sum, /*adds=*/true);
  const bool is_plain = sum.scalar_type() == at::kFloat && sum.is_contiguous();
  is_plain&& suits_own_matmul(a, b) ? own_matmul(a, b, sum, /*adds=*/true) : static_cast<void>(sum.addmm_(a, b));
}

// For mm, bmm, and an addmm that scales nothing.
Kernel matmul_kernel(const Graph& program, const Node& node) {
  if (Kernel wide = wide_matmul(program, node)) return wide;
  const bool adds = node.is("aten::addmm");
  const Op op(program, node);
  const bool is_plain =
      adds ? op.number("beta", 0) == 1 && op.number("alpha", 0) == 1 : node.is("aten::mm") || node.is("aten::bmm");
  const auto is_float = [&](ValueId id) { return program.type(id).dtype == DType::float32; };
  if (!is_plain || !std::ranges::all_of(node.operands, is_float)) return {};
  return [adds, general = aten_kernel(node)](Frame& frame) {
    const at::Tensor& a = frame.operands[adds ? 1 : 0];
    const at::Tensor& b = frame.operands[adds ? 2 : 1];
    if (!suits_own_matmul(a, b)) return general(frame);
    const at::Tensor& result = frame.results[0] = frame.new_result();
    if (adds) result.copy_(frame.operands[0]);
    own_matmul(a, b, result, adds);
  };
}

}  // namespace

double matmul_rate(int threads) {
  constexpr int64_t kSize = 768;
  constexpr std::chrono::milliseconds kDuration{150};
  const auto measure = [&] {
    use_threads(threads);
    const at::Tensor square = at::ones({kSize, kSize}, at::kFloat);
    at::Tensor result = square.clone();
    std::vector<std::chrono::duration<double>> times;
    const auto first = std::chrono::steady_clock::now();
    for (auto start = first; start - first < kDuration; start = std::chrono::steady_clock::now()) {
      suits_own_matmul(square, square) ? own_matmul(square, square, result, false)
                                       : static_cast<void>(at::mm_out(result, square, square));
      times.emplace_back(std::chrono::steady_clock::now() - start);
    }
    std::ranges::sort(times);
    return 2.0 * kSize * kSize * kSize / times[times.size() / 2].count();
  };
  return std::async(std::launch::async, measure).get();  // so that the caller keeps its own threads
}

at::Tensor cpu::multiply_wide(const at::Tensor& a, const at::Tensor& b) {
  Shape shape = a.sizes().vec();
  shape.back() = b.size(-1);
  const at::Tensor result = at::detail::empty_cpu(shape, at::kFloat);
  multiply_in_parts(a, b, result, /*adds=*/false);
  return result;
}

void cpu::add_matmul_kernels(KernelTable& table) {
  table["mm"] = table["bmm"] = table["addmm"] = matmul_kernel;
  table[ops::kAddMatmul] = always(add_matmul);
}

}  // namespace plait
