#include "runtime/cuda/backend.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/mm.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <unordered_set>

#include "compiler/ops/op_info.h"
#include "runtime/cpu/backend.h"

namespace plait::cuda {
namespace {

c10::DeviceAllocator& allocator() { return *c10::getDeviceAllocator(c10::kCUDA); }

bool needs_the_host(const Op& op) {
  // What these assert, which would end all use of the GPU, is not a matter of bounds alone.
  static const std::unordered_set<std::string_view> asserting{
      "masked_scatter",    "max_unpool2d",      "max_unpool3d",
      "multi_margin_loss", "repeat_interleave", "multilabel_margin_loss_forward"};
  static const std::unordered_set<std::string_view> contracting{"dot", "vdot", "addbmm"};
  const std::string_view family = op.family();
  const DType dtype = op.slot(0).type.dtype;
  const bool needs_reals =
      op_info(family).flops || contracting.contains(family) || family.find("pool") != std::string_view::npos;
  // No index into an empty dimension is safe.
  const auto& bounds_of = op_info(family).index_bounds;
  const auto is_empty = [](const IndexBounds& bounds) { return bounds.least > bounds.greatest; };
  return asserting.contains(family) || (family == "_assert_async" && dtype != DType::boolean) ||
         (needs_reals && is_integral(dtype)) || (bounds_of && std::ranges::any_of(bounds_of(op), is_empty)) ||
         !aten_op(*op.node().call).hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA);
}

// The host waits for the operands.
void run_on_host(const Kernel& kernel, Frame& frame) {
  static Backend& host = *cpu::make_backend(1).release();
  Frame there{frame.program,       frame.node,    frame.device, host,         host.stream(0),
              frame.result_shapes, frame.scalars, {},           frame.results};
  for (const at::Tensor& operand : frame.operands) there.operands.push_back(operand.cpu());
  kernel(there);
  frame.results = std::move(there.results);
}

bool is_linear_algebra(std::string_view family) {
  const std::array starts{"linalg_", "_linalg_", "cholesky", "_cholesky", "geqrf", "ormqr", "triangular_solve"};
  return family != "linalg_vector_norm" &&
         std::ranges::any_of(starts, [&](const char* start) { return family.starts_with(start); });
}

// PyTorch loads these kernels at their first use, and fails if two threads get there at once.
void load_linear_algebra(Stream& stream) {
  static std::once_flag loaded;
  std::call_once(loaded, [&] { at::linalg_cholesky_ex(stream.empty({1, 1}, at::kFloat).fill_(1)); });
}

Kernel library_kernel(const Graph& program, const Node& node) {
  const Op op(program, node);
  const std::string_view family = op.family();
  const bool on_host = needs_the_host(op);
  const bool takes_channels_last = family.find("batch_norm") != std::string_view::npos ||
                                   family.find("pool2d") != std::string_view::npos ||
                                   family.find("upsample") != std::string_view::npos;
  return [on_host, solves = is_linear_algebra(family),
          kernel = aten_kernel(node, !on_host && takes_channels_last)](Frame& frame) {
    if (solves) load_linear_algebra(frame.stream);
    on_host ? run_on_host(kernel, frame) : kernel(frame);
    for (size_t r = 0; r < frame.results.size(); ++r) {
      at::Tensor& result = frame.results[r];
      // A GPU's kernel may leave out, or add, a workspace that only its own backward kernel could read.
      if (result.defined() && (result.numel() == 0 || product(frame.result_shapes[r]) == 0)) result.reset();
      if (result.defined() && result.is_cpu()) result = result.to(frame.stream.place());
    }
  };
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Shape& gpus) : gpus_(gpus) {
    for (const int64_t gpu : gpus) {
      const c10::Device place(c10::kCUDA, static_cast<c10::DeviceIndex>(gpu));
      at::empty({1}, place);  // PyTorch sets CUDA up at the first tensor
      streams_.emplace_back(place);
    }
    add_fused_kernels(kernels_);
    add_check_kernels(kernels_);
    add_matmul_kernels(kernels_);
    cuda::add_grouped_mm_kernels(kernels_);
  }

  const Platform& platform() const override { return kCuda; }
  Stream& stream(int64_t local) override { return streams_[local]; }

  Kernel kernel_for(const Graph& program, const Node& node) const override {
    const Kernel own = find_kernel(kernels_, program, node);
    return own ? own : library_kernel(program, node);
  }

  bool runs_on_host(const Graph& program, const Node& node) const override {
    return node.call->op.starts_with("aten::") && !find_kernel(kernels_, program, node) &&
           needs_the_host(Op(program, node));
  }

  at::Tensor multiply_wide(const at::Tensor& a, const at::Tensor& b) const override {
    return a.dim() == 3 ? at::bmm(a, b, at::kFloat) : at::mm(a, b, at::kFloat);
  }

  at::Tensor draw(const Frame& frame, const Value& value, const Draw& how) const override {
    return cuda::draw(static_cast<CudaStream&>(frame.stream), value, frame.device, how);
  }
  std::optional<std::array<at::Tensor, 2>> attend(const Attention& attention) const override {
    return cuda::attend(attention);
  }
  std::optional<std::array<at::Tensor, 3>> attend_backward(const Attention& attention,
                                                           const Attention::Outcome& outcome) const override {
    return cuda::attend_backward(attention, outcome);
  }

  MemoryUse memory_use() const override {
    MemoryUse most;
    for (const CudaStream& each : streams_) {
      const auto all = allocator().getDeviceStats(each.place().index()).allocated_bytes[0];
      most.add(all.current, all.peak);
    }
    return most;
  }

  std::pair<size_t, size_t> capacity() const override {
    return allocator().getMemoryInfo(streams_[0].place().index());
  }

  void reset_peak() override {
    for (const CudaStream& each : streams_) allocator().resetPeakStats(each.place().index());
  }

  void trim() override { allocator().emptyCache(); }
  Shape gpus() const override { return gpus_; }

 private:
  Shape gpus_;
  std::deque<CudaStream> streams_;
  KernelTable kernels_ = common_kernels();
};

}  // namespace

int64_t visible_gpus() {
  return c10::impl::hasDeviceGuardImpl(c10::kCUDA) ? c10::impl::getDeviceGuardImpl(c10::kCUDA)->deviceCount() : 0;
}

std::unique_ptr<Backend> make_backend(const Shape& gpus) { return std::make_unique<CudaBackend>(gpus); }

}  // namespace plait::cuda
