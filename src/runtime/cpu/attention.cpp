#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include <cstring>

#include "runtime/cpu/backend.h"
#include "runtime/cpu/vector/matrices.h"

namespace plait::cpu {
namespace {

using at::Tensor;

// Beyond this many keys, a block of scores outgrows the second-level cache.
constexpr int64_t kMaxKeys = 2048;

Tensor dense_rows(const Tensor& tensor) { return tensor.stride(-1) == 1 ? tensor : tensor.contiguous(); }

std::optional<Tensor> dense_mask(const Attention& a) {
  return a.mask.defined() ? std::optional(dense_rows(a.mask)) : std::nullopt;
}

// Laid out by position, as a model's next op wants it. A logsumexp has no fourth dimension.
Tensor new_heads(c10::IntArrayRef sizes) {
  const int64_t width = sizes.size() == 4 ? sizes[3] : 1;
  const std::array strides{sizes[2] * sizes[1] * width, width, sizes[1] * width, int64_t{1}};
  return at::detail::empty_strided_cpu(sizes, {strides.data(), sizes.size()}, at::kFloat);
}

Tensor new_zero_heads(c10::IntArrayRef sizes) {
  Tensor heads = new_heads(sizes);
  std::memset(heads.data_ptr(), 0, heads.nbytes());
  return heads;
}

HeadGroup::PerHead heads_from(const Tensor& t, int64_t batch, int64_t head) {
  if (!t.defined()) return {};
  const c10::IntArrayRef steps = t.strides();
  float* first = static_cast<float*>(t.data_ptr()) + batch * steps[0] + head * steps[1];
  return {{first, t.size(2), t.dim() == 4 ? t.size(3) : 1, steps[2], 1}, steps[1]};
}

// Calls `work` with each group, its batch and its key head.
void for_each_group(const Attention& a, const Tensor& result, const Tensor& logsumexp,
                    const std::function<void(const HeadGroup&, int64_t, int64_t)>& work) {
  const Tensor query = dense_rows(a.query);
  const Tensor key = dense_rows(a.key);
  const Tensor value = dense_rows(a.value);
  const int64_t key_heads = key.size(1);
  const int64_t heads = query.size(1) / key_heads;
  Tensor mask = a.mask;
  if (mask.defined()) {
    Shape rows = mask.sizes().vec();
    rows.back() = key.size(2);
    mask = dense_rows(mask.expand(rows)).expand({query.size(0), query.size(1), query.size(2), key.size(2)});
  }
  const auto scale = static_cast<float>(a.scale);
  at::parallel_for(0, query.size(0) * key_heads, 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const int64_t batch = i / key_heads;
      const int64_t head = i % key_heads;
      const auto own = [&](const Tensor& t) { return heads_from(t, batch, head * heads); };
      work({heads, own(query), heads_from(key, batch, head).first, heads_from(value, batch, head).first, own(mask),
            a.causal, scale, own(result), own(logsumexp)},
           batch, head);
    }
  });
}

bool has_fused_kernel(const Attention& a) { return a.dropout == 0 && a.value.size(3) == a.query.size(3); }

bool suits_own_kernel(const Attention& a) {
  const auto is_floats = [](const Tensor& t) {
    return !t.defined() || (t.scalar_type() == at::kFloat && t.numel() > 0);
  };
  return matrix_kernels() != nullptr && is_floats(a.query) && is_floats(a.key) && is_floats(a.mask) &&
         a.key.size(2) <= kMaxKeys && a.scale > 0 && a.key.size(0) * a.key.size(1) >= at::get_num_threads();
}

std::array<Tensor, 2> own_attention(const Attention& a) {
  const Tensor result = new_heads(a.query.sizes());
  const Tensor logsumexp = new_heads(a.query.sizes().slice(0, 3));
  for_each_group(a, result, logsumexp, [](const HeadGroup& group, int64_t /*batch*/, int64_t /*head*/) {
    matrix_kernels()->attend(group, this_threads_scratch);
  });
  return {result, logsumexp};
}

std::array<Tensor, 3> own_attention_backward(const Attention& a, const Tensor& gradient, const Tensor& result,
                                             const Tensor& logsumexp) {
  const Tensor incoming = dense_rows(gradient);
  std::array outgoing{new_heads(a.query.sizes()), new_zero_heads(a.key.sizes()), new_zero_heads(a.value.sizes())};
  for_each_group(a, dense_rows(result), logsumexp, [&](const HeadGroup& group, int64_t batch, int64_t head) {
    const HeadGroupGradients gradients{
        heads_from(incoming, batch, head * group.heads), heads_from(outgoing[0], batch, head * group.heads),
        heads_from(outgoing[1], batch, head).first, heads_from(outgoing[2], batch, head).first};
    matrix_kernels()->attend_backward(group, gradients, this_threads_scratch);
  });
  return outgoing;
}

}  // namespace

std::optional<std::array<Tensor, 2>> attend(const Attention& a) {
  if (!has_fused_kernel(a)) return std::nullopt;
  if (suits_own_kernel(a)) return own_attention(a);
  const auto [result, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
      dense_rows(a.query), dense_rows(a.key), dense_rows(a.value), 0, a.causal, dense_mask(a), a.scale);
  return std::array{result, logsumexp};
}

std::optional<std::array<Tensor, 3>> attend_backward(const Attention& a, const Attention::Outcome& outcome) {
  if (!has_fused_kernel(a)) return std::nullopt;
  if (suits_own_kernel(a)) return own_attention_backward(a, outcome.gradient, outcome.result, outcome.logsumexp);
  const auto [of_query, of_key, of_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      dense_rows(outcome.gradient), dense_rows(a.query), dense_rows(a.key), dense_rows(a.value),
      dense_rows(outcome.result), outcome.logsumexp, 0, a.causal, dense_mask(a), a.scale);
  return std::array{of_query, of_key, of_value};
}

}  // namespace plait::cpu
