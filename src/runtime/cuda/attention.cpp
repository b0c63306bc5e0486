// Attention by the kernel that eager PyTorch would choose on this card: cuDNN's, flash or the memory-efficient one.
#include <ATen/SDPBackend.h>
#include <ATen/core/Generator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <bit>

#include "base/hash.h"
#include "ir/view.h"
#include "runtime/cuda/backend.h"

namespace plait::cuda {
namespace {

using at::SDPBackend;
using at::Tensor;

constexpr int64_t kWidthUnit = 8;
constexpr int64_t kMaskUnit = 16;
constexpr int64_t kLogsumexpUnit = 32;

// Contiguous, and with zeros up to a multiple of `unit` in the last dimension.
Tensor padded(const Tensor& tensor, int64_t unit) {
  Shape shape = tensor.sizes().vec();
  shape.back() = ceil_div(shape.back(), unit) * unit;
  const bool fits = shape.back() == tensor.size(-1);
  // The kernels test the stride even of a dimension of size 1.
  if (fits && tensor.is_contiguous() && tensor.storage_offset() % unit == 0)
    return tensor.as_strided(shape, contiguous_strides(shape));
  const Tensor result = fits ? tensor.new_empty(shape) : tensor.new_zeros(shape);
  result.narrow(-1, 0, tensor.size(-1)).copy_(tensor);
  return result;
}

// With the heads of one position side by side, as the kernels lay out their results.
Tensor by_position(const Tensor& tensor) { return padded(tensor.transpose(1, 2), kWidthUnit).transpose(1, 2); }

// The kernels take any strides that keep each head's row whole and aligned, as those of a slice of a joint
// projection.
Tensor aligned(const Tensor& tensor) {
  const auto is_whole_units = [](int64_t count) { return count > 0 && count % kWidthUnit == 0; };
  const bool fits = tensor.stride(3) == 1 && is_whole_units(tensor.size(3)) &&
                    tensor.storage_offset() % kWidthUnit == 0 &&
                    std::all_of(tensor.strides().begin(), tensor.strides().end() - 1, is_whole_units);
  return fits ? tensor : by_position(tensor);
}

class Call {
 public:
  explicit Call(const Attention& a)
      : a_(a), query_(aligned(a.query)), key_(aligned(a.key)), value_(aligned(a.value)) {
    if (a.mask.defined()) {
      Shape shape = a.mask.sizes().vec();
      shape.back() = key_.size(2);
      bias_ = padded(a.mask.to(query_.dtype()).expand(shape), kMaskUnit).narrow(-1, 0, key_.size(2));
      while (bias_.dim() < 4) bias_ = bias_.unsqueeze(0);
    }
    kernel_ = choose();
    if (kernel_ != SDPBackend::efficient_attention) return;
    copies_ = query_.size(1) / key_.size(1);
    std::tie(key_, value_) = std::pair{repeated(key_), repeated(value_)};
    if (bias_.defined()) bias_ = bias_.expand({query_.size(0), query_.size(1), query_.size(2), key_.size(2)});
  }

  bool is_fused() const { return kernel_ != SDPBackend::math; }

  std::array<Tensor, 2> forward() const {
    const auto unpadded = [&](const auto& results) -> std::array<Tensor, 2> {
      const Tensor& sums = std::get<1>(results);
      return {std::get<0>(results).narrow(3, 0, a_.value.size(3)),
              (sums.dim() == 4 ? sums.squeeze(3) : sums).narrow(2, 0, query_.size(2))};
    };
    if (kernel_ == SDPBackend::flash_attention)
      return unpadded(
          at::_scaled_dot_product_flash_attention(query_, key_, value_, a_.dropout, a_.causal, false, a_.scale));
    const std::optional<Tensor> bias = bias_.defined() ? std::optional(bias_) : std::nullopt;
    if (kernel_ == SDPBackend::cudnn_attention)
      return unpadded(at::_scaled_dot_product_cudnn_attention(query_, key_, value_, bias, true, a_.dropout,
                                                              a_.causal, false, a_.scale));
    return unpadded(at::_scaled_dot_product_efficient_attention(query_, key_, value_, bias, true, a_.dropout,
                                                                a_.causal, a_.scale));
  }

  std::array<Tensor, 3> backward(const Attention::Outcome& outcome) const {
    const auto unpadded = [&](const auto& results) -> std::array<Tensor, 3> {
      const auto cut = [&](const Tensor& tensor, const Tensor& like) { return tensor.narrow(3, 0, like.size(3)); };
      return {cut(std::get<0>(results), a_.query), summed(cut(std::get<1>(results), a_.key)),
              summed(cut(std::get<2>(results), a_.value))};
    };
    const Tensor gradient = by_position(outcome.gradient);
    const Tensor result = by_position(outcome.result);
    if (kernel_ == SDPBackend::efficient_attention) {
      const Tensor state = random_state(false);
      return unpadded(at::_scaled_dot_product_efficient_attention_backward(
          gradient, query_, key_, value_, bias_, result, padded(outcome.logsumexp, kLogsumexpUnit), state[0],
          state[1], a_.dropout, {true, true, true, false}, a_.causal, a_.scale));
    }
    const Tensor state = random_state(true);
    const Tensor sums = outcome.logsumexp.contiguous();
    if (kernel_ == SDPBackend::flash_attention) {
      return unpadded(at::_scaled_dot_product_flash_attention_backward(
          gradient, query_, key_, value_, result, sums, {}, {}, query_.size(2), key_.size(2), a_.dropout, a_.causal,
          state.view(at::kUInt64), state[0].view(at::kUInt64), a_.scale));
    }
    return unpadded(at::_scaled_dot_product_cudnn_attention_backward(
        gradient, query_, key_, value_, result, sums.unsqueeze(3), state[0], state[2], bias_, {}, {},
        query_.size(2), key_.size(2), a_.dropout, a_.causal, a_.scale));
  }

  // The kernels number their random numbers within a shard, so each shard has a stream of its own.
  int64_t seed() const {
    const int64_t shard = tile_index(a_.whole_query().sharding.tiled_axes(), a_.frame.device);
    return static_cast<int64_t>(mix(mix(a_.seed, a_.call), shard) >> 1);
  }

 private:
  // Backward must take the kernel that forward took, whatever PyTorch's switches say by then.
  SDPBackend choose() const {
    static std::mutex mutex;
    static auto& known = *new std::map<Key, SDPBackend>;
    Key key{query_.get_device(), static_cast<int64_t>(query_.scalar_type()), a_.causal ? 1 : 0,
            std::bit_cast<int64_t>(a_.dropout)};
    for (const Tensor& tensor : {query_, key_, value_, bias_})
      append_list(key, tensor.defined() ? tensor.sizes() : c10::IntArrayRef());
    {
      const std::scoped_lock lock(mutex);
      if (const auto found = known.find(key); found != known.end()) return found->second;
    }
    const SDPBackend kernel = ask_pytorch();
    const std::scoped_lock lock(mutex);
    return known.try_emplace(std::move(key), kernel).first->second;
  }

  SDPBackend ask_pytorch() const {
    if (query_.scalar_type() == at::kDouble) return SDPBackend::math;
    // Some kernels can go forward at a width at which they cannot go backward.
    const Tensor query = query_.detach().set_requires_grad(true);
    const c10::AutoGradMode as_in_training(true);
    const auto choice = [&](const Tensor& key, const Tensor& value) {
      return static_cast<SDPBackend>(
          at::_fused_sdp_choice(query, key, value, bias_.defined() ? std::optional(bias_) : std::nullopt,
                                a_.dropout, a_.causal, a_.scale, key.size(1) != query.size(1)));
    };
    const SDPBackend kernel = choice(key_, value_);
    // cuDNN has given NaN gradients with a mask at these lengths.
    if (kernel == SDPBackend::cudnn_attention && bias_.defined() &&
        (query.size(2) % 128 == 64 || key_.size(2) % 128 == 64))
      return SDPBackend::efficient_attention;
    if (kernel != SDPBackend::math || key_.size(1) == query.size(1)) return kernel;
    // The memory-efficient kernel needs a key head for each query head, which is still far less than the scores.
    const auto widened = [&](const Tensor& heads) {
      return heads.narrow(1, 0, 1).expand({-1, query.size(1), -1, -1});
    };
    return choice(widened(key_), widened(value_)) == SDPBackend::math ? kernel : SDPBackend::efficient_attention;
  }

  // The seed, and the offset 0 at two alignments. Without dropout, no kernel reads them.
  Tensor random_state(bool on_gpu) const {
    const auto fill = [&](const Tensor& words) { words.zero_().mutable_data_ptr<int64_t>()[0] = seed(); };
    if (on_gpu && a_.dropout > 0) return a_.frame.stream.upload({4}, at::kLong, fill);
    const Tensor words = query_.new_empty({4}, at::device(on_gpu ? query_.device() : c10::kCPU).dtype(at::kLong));
    if (!on_gpu) fill(words);
    return words;
  }

  Tensor repeated(const Tensor& heads) const {
    return copies_ == 1 ? heads
                        : heads.transpose(1, 2)
                              .unsqueeze(3)
                              .expand({-1, -1, -1, copies_, -1})
                              .contiguous()
                              .flatten(2, 3)
                              .transpose(1, 2);
  }
  Tensor summed(const Tensor& heads) const {
    return copies_ == 1 ? heads : heads.unflatten(1, {-1, copies_}).sum(2);
  }

  const Attention& a_;
  Tensor query_;
  Tensor key_;
  Tensor value_;
  Tensor bias_;
  SDPBackend kernel_;
  // How many copies of each key head the kernel needs.
  int64_t copies_ = 1;
};

}  // namespace

std::optional<std::array<Tensor, 2>> attend(const Attention& attention) {
  const Call call(attention);
  if (!call.is_fused()) return std::nullopt;
  if (attention.dropout == 0) return call.forward();
  // The kernels draw from the GPU's own generator, which is lent for the call.
  static std::array<std::mutex, 128> mutexes;
  const std::scoped_lock lock(mutexes.at(attention.query.get_device()));
  at::Generator generator = at::detail::getCUDAHooks().getDefaultGenerator(attention.query.device().index());
  const auto restore = c10::make_scope_exit([&, seed = generator.current_seed(), offset = generator.get_offset()] {
    generator.set_current_seed(seed);
    generator.set_offset(offset);
  });
  generator.set_current_seed(call.seed());
  return call.forward();
}

std::optional<std::array<Tensor, 3>> attend_backward(const Attention& attention,
                                                     const Attention::Outcome& outcome) {
  const Call call(attention);
  if (!call.is_fused()) return std::nullopt;
  return call.backward(outcome);
}

}  // namespace plait::cuda
