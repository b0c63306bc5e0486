// A GPU's kernel that meets a bad index asserts, and that ends every later use of the GPU in the process. So data
// is checked first. Bad data goes to the CPU's kernel, which refuses it in PyTorch's own words.
#include <unordered_set>

#include "runtime/kernel.h"

namespace plait {
namespace {

// Each element of an operand is from `least` to `greatest`, or is the one that is ignored.
struct Bounds {
  int operand;
  int64_t least;
  int64_t greatest;
  std::optional<int64_t> ignored{};

  bool hold_in(const Frame& frame) const {
    const at::Tensor& given = frame.operands[operand];
    // A narrow integer would wrap the bounds round.
    const at::Tensor values = given.is_floating_point() ? given : given.to(at::kLong);
    const at::Tensor good = values.ge(least).logical_and_(values.le(greatest));
    return (ignored ? good.logical_or_(values.eq(*ignored)) : good).all().item<bool>();
  }
};

std::vector<Bounds> bounds_of_advanced_index(const Op& op) {
  std::vector<Bounds> bounds;
  int64_t dim = 0;
  for (const Slot& index : op.tensors("indices")) {
    const bool is_mask = index.type.dtype == DType::boolean || index.type.dtype == DType::uint8;
    const int64_t size = op.tensor("self")[dim].size;
    if (index && !is_mask) bounds.push_back({index.index, -size, size - 1});
    dim += is_mask ? index.rank() : 1;
  }
  return bounds;
}

std::vector<Bounds> bounds_of(const Op& op) {
  const std::string_view family = op.family();
  const Slot self = op.tensor("self");
  if (family == "embedding") return {{op.tensor("indices").index, 0, op.tensor("weight")[0].size - 1}};
  if (family == "embedding_dense_backward") return {{op.tensor("indices").index, 0, op.result()[0].size - 1}};
  if (family == "nll_loss_forward" || family == "nll_loss2d_forward") {
    return {{op.tensor("target").index, 0, self[self.rank() == 1 ? 0 : 1].size - 1, op.integer("ignore_index")}};
  }
  if (family == "binary_cross_entropy") return {{self.index, 0, 1}, {op.tensor("target").index, 0, 1}};
  if (!op.tensors("indices").empty() && self) return bounds_of_advanced_index(op);
  const Slot index = op.tensor("index");
  if (!index || !self) return {};
  // gather, scatter and index_*, along one dimension; take and put, over all elements.
  const int64_t size = op.has("dim") && self.rank() > 0 ? self[op.integer("dim")].size : product(self.type.shape);
  const bool counts_from_end = !op.has("dim") || family == "index_fill";
  return {{index.index, counts_from_end ? -size : 0, size - 1}};
}

// What these assert is not a matter of bounds alone.
bool asserts_more(std::string_view family) {
  static const std::unordered_set<std::string_view> families{"_assert_async",
                                                             "masked_scatter",
                                                             "max_unpool2d",
                                                             "max_unpool3d",
                                                             "multi_margin_loss",
                                                             "repeat_interleave",
                                                             "multilabel_margin_loss_forward"};
  return families.contains(family);
}

void run_on_cpu(const Kernel& kernel, Frame& frame) {
  for (at::Tensor& operand : frame.operands) operand = operand.cpu();
  const c10::Device place = std::exchange(frame.place, c10::kCPU);
  kernel(frame);
  frame.place = place;
}

}  // namespace

Kernel on_cpu(Kernel kernel) {
  return [kernel = std::move(kernel)](Frame& frame) {
    frame.place.is_cpu() ? kernel(frame) : run_on_cpu(kernel, frame);
  };
}

Kernel guarded_for_gpu(Kernel kernel, const Op& op) {
  if (asserts_more(op.family())) return on_cpu(std::move(kernel));
  std::vector<Bounds> bounds = bounds_of(op);
  if (bounds.empty()) return kernel;
  return [kernel = std::move(kernel), bounds = std::move(bounds)](Frame& frame) {
    const bool good = std::ranges::all_of(bounds, [&](const Bounds& each) { return each.hold_in(frame); });
    good ? kernel(frame) : run_on_cpu(kernel, frame);
  };
}

}  // namespace plait
