#include "runtime/cpu/backend.h"

#include <ATen/EmptyTensor.h>
#include <unistd.h>

#include <deque>
#include <span>

#include "ir/ops.h"
#include "runtime/cpu/memory_pool.h"
#include "runtime/kernels/checks.h"

namespace plait::cpu {
namespace {

class CpuStream final : public Stream {
 public:
  CpuStream() : Stream(c10::kCPU) {}

  at::Tensor upload_now(const at::Tensor& host) override { return host; }
  void adopt_this_thread() override { allocate_this_threads_tensors_from(pool); }

  at::Tensor empty(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) override {
    return at::detail::empty_strided_cpu(sizes, strides, dtype);
  }
  at::Tensor empty(c10::IntArrayRef sizes, c10::ScalarType dtype) override {
    return at::detail::empty_cpu(sizes, dtype);
  }

  at::Tensor upload(c10::IntArrayRef sizes, c10::ScalarType dtype,
                    c10::function_ref<void(const at::Tensor&)> fill) override {
    at::Tensor tensor = empty(sizes, dtype);
    fill(tensor);
    return tensor;
  }

  void check_room(int64_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, pool.has_room(bytes), "plait: a device ran out of memory for ", bytes,
                     " bytes");
  }

  MemoryPool& pool = new_memory_pool();
};

template <typename Number>
void check_each(const Frame& frame, const at::Tensor& values) {
  const CheckedRange range(frame.node);
  for (const Number value : std::span(values.const_data_ptr<Number>(), values.numel())) {
    if (!(value >= static_cast<Number>(range.least) && value <= static_cast<Number>(range.greatest)) &&
        value != static_cast<Number>(range.ignored))
      refuse_index({&frame.node, std::is_integral_v<Number> ? static_cast<int64_t>(value) : 0});
  }
}

void check(Frame& frame) {
  const at::Tensor values = distinct_elements(frame.results[0] = std::move(frame.operands[0]));
  values.is_floating_point() ? check_each<double>(frame, values.to(at::kDouble))
                             : check_each<int64_t>(frame, values.to(at::kLong));
}

// Accelerators count integers too, and models rely on that.
Kernel histogram(const Graph& program, const Node& node) {
  if (is_floating(program.type(node.operands[0]).dtype)) return {};
  return [kernel = aten_kernel(node)](Frame& frame) {
    frame.operands[0] = frame.operands[0].to(at::kDouble);
    kernel(frame);
  };
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int64_t devices) : streams_(devices) {
    add_fused_kernels(kernels_);
    add_matmul_kernels(kernels_);
    kernels_[ops::kCheck] = always(check);
    kernels_[ops::kMoment] = always(moment);
    kernels_["histc"] = histogram;
  }

  const Platform& platform() const override { return kCpu; }
  Stream& stream(int64_t local) override { return streams_[local]; }

  Kernel kernel_for(const Graph& program, const Node& node) const override {
    const Kernel own = find_kernel(kernels_, program, node);
    return own ? own : aten_kernel(node);
  }

  at::Tensor multiply_wide(const at::Tensor& a, const at::Tensor& b) const override {
    return cpu::multiply_wide(a, b);
  }

  at::Tensor draw(const Frame& frame, const Value& value, const Draw& how) const override {
    return cpu::draw(value, frame.device, how);
  }
  std::optional<std::array<at::Tensor, 2>> attend(const Attention& attention) const override {
    return cpu::attend(attention);
  }
  std::optional<std::array<at::Tensor, 3>> attend_backward(const Attention& attention,
                                                           const Attention::Outcome& outcome) const override {
    return cpu::attend_backward(attention, outcome);
  }

  MemoryUse memory_use() const override {
    MemoryUse most;
    for (const CpuStream& each : streams_)
      most.add(static_cast<int64_t>(each.pool.bytes_in_use()), static_cast<int64_t>(each.pool.peak_bytes()));
    return most;
  }

  std::pair<size_t, size_t> capacity() const override {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    return {page * sysconf(_SC_AVPHYS_PAGES), page * sysconf(_SC_PHYS_PAGES)};
  }

  void reset_peak() override {
    for (CpuStream& each : streams_) each.pool.reset_peak();
  }

  void trim() override {
    for (CpuStream& each : streams_) each.pool.trim();
  }

  MemoryPool* pool_for_arrivals() override { return &streams_[0].pool; }

 private:
  std::deque<CpuStream> streams_;
  KernelTable kernels_ = common_kernels();
};

}  // namespace

std::unique_ptr<Backend> make_backend(int64_t devices) { return std::make_unique<CpuBackend>(devices); }

}  // namespace plait::cpu
