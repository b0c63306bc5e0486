// The graph has the CPU's op on every platform, so that one rule serves both. A GPU has two kernels to stand in for
// it: flash attention for bfloat16 without a mask, and the memory-efficient one for the rest.
#include "runtime/kernels/attention.h"

#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include <cmath>

namespace plait {
namespace {

using at::Tensor;

constexpr int64_t kWidthUnit = 8;
constexpr int64_t kMaskUnit = 16;
constexpr int64_t kLogsumexpUnit = 32;

std::optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// Contiguous, at an aligned address, and with zeros up to a multiple of `unit` in the last dimension.
Tensor padded(const Tensor& tensor, int64_t unit) {
  Shape shape = tensor.sizes().vec();
  shape.back() = ceil_div(shape.back(), unit) * unit;
  const bool fits = shape.back() == tensor.size(-1);
  if (fits && tensor.is_contiguous() && tensor.storage_offset() % unit == 0) return tensor;
  const Tensor result = fits ? tensor.new_empty(shape) : tensor.new_zeros(shape);
  result.narrow(-1, 0, tensor.size(-1)).copy_(tensor);
  return result;
}

// The GPU's kernels want the heads of one position side by side.
Tensor by_position(const Tensor& tensor) { return padded(tensor.transpose(1, 2), kWidthUnit).transpose(1, 2); }

struct OnGpu {
  bool flash;
  // How many copies of each key head the kernel needs.
  int64_t copies;
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor bias;
  double scale;

  explicit OnGpu(const Attention& a)
      : flash(a.query.scalar_type() == at::kBFloat16 && !a.mask.defined() && a.query.size(3) <= 128 &&
              (!a.causal || a.query.size(2) == a.key.size(2))),
        copies(flash ? 1 : a.query.size(1) / a.key.size(1)),
        query(by_position(a.query)),
        key(by_position(repeated(a.key))),
        value(by_position(repeated(a.value))),
        scale(a.scale.value_or(1 / std::sqrt(static_cast<double>(a.query.size(3))))) {
    if (!a.mask.defined()) return;
    Shape shape = a.mask.sizes().vec();
    shape.back() = key.size(2);
    bias = padded(a.mask.to(query.dtype()).expand(shape), kMaskUnit)
               .narrow(-1, 0, key.size(2))
               .expand({query.size(0), query.size(1), query.size(2), key.size(2)});
  }

  Tensor repeated(const Tensor& heads) const {
    return heads.unsqueeze(2).expand({-1, -1, copies, -1, -1}).flatten(1, 2);
  }
  Tensor summed(const Tensor& heads) const { return copies == 1 ? heads : heads.unflatten(1, {-1, copies}).sum(2); }
};

// No fused kernel of a GPU takes float64.
bool runs_on_cpu(const Attention& a) { return a.query.is_cpu() || a.query.scalar_type() == at::kDouble; }

Tensor on_cpu(const Tensor& tensor) { return tensor.defined() ? dense_rows(tensor.cpu()) : tensor; }

void forward(Frame& frame) { std::ranges::copy(Attention::of(frame).forward(), frame.results.begin()); }

void backward(Frame& frame) {
  const auto gradients =
      Attention::of(frame).backward(frame.named("grad_out"), frame.named("out"), frame.named("logsumexp"));
  std::ranges::copy(gradients, frame.results.begin());
}

}  // namespace

Attention Attention::of(const Frame& frame) {
  const Op op(frame.program, frame.node);
  return {frame.named("query"), frame.named("key"),
          frame.named("value"), frame.named("attn_mask"),
          op.flag("is_causal"), op.has("scale") ? std::optional(op.number("scale")) : std::nullopt};
}

std::array<Tensor, 2> Attention::forward() const {
  if (suits_own_kernel(*this)) return own_attention(*this);
  if (runs_on_cpu(*this)) {
    const auto [result, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
        on_cpu(query), on_cpu(key), on_cpu(value), 0, causal, if_defined(on_cpu(mask)), scale);
    return {result.to(query.device()), logsumexp.to(query.device())};
  }
  const OnGpu g(*this);
  const auto unpadded = [&](const auto& results) -> std::array<Tensor, 2> {
    return {std::get<0>(results).narrow(3, 0, query.size(3)), std::get<1>(results).narrow(2, 0, query.size(2))};
  };
  if (g.flash)
    return unpadded(at::_scaled_dot_product_flash_attention(g.query, g.key, g.value, 0, causal, false, g.scale));
  return unpadded(at::_scaled_dot_product_efficient_attention(g.query, g.key, g.value, if_defined(g.bias), true, 0,
                                                              causal, g.scale));
}

std::array<Tensor, 3> Attention::backward(const Tensor& gradient, const Tensor& result,
                                          const Tensor& logsumexp) const {
  if (suits_own_kernel(*this)) return own_attention_backward(*this, gradient, result, logsumexp);
  if (runs_on_cpu(*this)) {
    const auto [of_query, of_key, of_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        on_cpu(gradient), on_cpu(query), on_cpu(key), on_cpu(value), on_cpu(result), logsumexp.cpu(), 0, causal,
        if_defined(on_cpu(mask)), scale);
    return {of_query.to(query.device()), of_key.to(query.device()), of_value.to(query.device())};
  }
  const OnGpu g(*this);
  const auto unpadded = [&](const auto& results) -> std::array<Tensor, 3> {
    const auto cut = [&](const Tensor& tensor) { return tensor.narrow(3, 0, query.size(3)); };
    return {cut(std::get<0>(results)), g.summed(cut(std::get<1>(results))), g.summed(cut(std::get<2>(results)))};
  };
  // Without dropout, the kernels do not read the random state.
  if (g.flash) {
    const Tensor state = query.new_empty({2}, at::kUInt64);
    return unpadded(at::_scaled_dot_product_flash_attention_backward(
        by_position(gradient), g.query, g.key, g.value, by_position(result), logsumexp.contiguous(), {}, {},
        query.size(2), key.size(2), 0, causal, state, state, g.scale));
  }
  const Tensor state = query.new_empty({}, at::kLong);
  return unpadded(at::_scaled_dot_product_efficient_attention_backward(
      by_position(gradient), g.query, g.key, g.value, g.bias, by_position(result),
      padded(logsumexp, kLogsumexpUnit), state, state, 0, {true, true, true, false}, causal, g.scale));
}

void add_attention_kernels(KernelTable& table) {
  table["_scaled_dot_product_flash_attention_for_cpu"] = always(forward);
  table["_scaled_dot_product_flash_attention_for_cpu_backward"] = always(backward);
}

}  // namespace plait
