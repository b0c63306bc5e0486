// CUDA's three kernels for attention, and PyTorch's choice among them. Tensors are batch x heads x length x width.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/empty_like.h>

#include <numbers>

#include "install.h"
#include "settings.h"
#include "tensors.h"

namespace mock {
namespace {

using at::SDPBackend;
using at::Tensor;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;
using FourResults = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using NineResults = std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor>;

constexpr SDPBackend kFlash = SDPBackend::flash_attention;
constexpr SDPBackend kCudnn = SDPBackend::cudnn_attention;
constexpr SDPBackend kEfficient = SDPBackend::efficient_attention;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kBiasUnit = 16;
constexpr int64_t kLogsumexpUnit = 32;

struct Philox {
  int64_t seed = 0;
  int64_t offset = 0;
};

bool has_aligned_rows(const Tensor& tensor, int64_t unit) {
  for (int64_t d = 0; d < 3; ++d) {
    if (tensor.size(d) > 1 && tensor.stride(d) % unit != 0) return false;
  }
  return (tensor.stride(3) == 1 || tensor.size(3) == 1) && starts_at_16_bytes(tensor);
}

struct Problem {
  SDPBackend kernel;
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor bias;
  double dropout;
  bool causal;
  std::optional<double> scale;

  // Of everything but the strides.
  bool suits_the_kernel() const {
    if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4 || query.size(2) == 0 || key.size(2) == 0)
      return false;
    const c10::ScalarType dtype = query.scalar_type();
    const int64_t unit = 16 / query.element_size();
    const int64_t widest = std::max(query.size(3), value.size(3));
    const bool is_ampere = settings.architecture >= 80;
    const bool is_16_bit = dtype == at::kHalf || (dtype == at::kBFloat16 && is_ampere);
    if (key.scalar_type() != dtype || value.scalar_type() != dtype || key.size(0) != query.size(0) ||
        key.size(3) != query.size(3) || key.sizes().slice(0, 3) != value.sizes().slice(0, 3) || key.size(1) == 0 ||
        query.size(1) % key.size(1) != 0)
      return false;
    if (kernel == kFlash)
      return is_16_bit && is_ampere && !bias.defined() && query.size(3) == value.size(3) && widest <= 256;
    if (query.size(3) % unit != 0 || value.size(3) % unit != 0) return false;
    if (kernel == kEfficient) return (is_16_bit || dtype == at::kFloat) && key.size(1) == query.size(1);
    return is_16_bit && is_ampere && widest <= (settings.architecture == 90 ? 256 : 128) && key.size(2) > 1 &&
           (query.size(2) > 1 || dropout == 0);
  }
};

// One call of a kernel, in float32 on the host.
class Call {
 public:
  Call(Problem problem, const char* name) : p_(std::move(problem)), name_(name), gpu_(p_.query.device()) {
    TORCH_CHECK(p_.suits_the_kernel(), name, " has no kernel for ", p_.query.scalar_type(), " ", p_.query.sizes(),
                ", ", p_.key.sizes(), " and ", p_.value.sizes(), " on sm_", settings.architecture);
    // It looks at the stride between heads even if there is only one.
    for (const Tensor& tensor : {p_.query, p_.key, p_.value}) {
      TORCH_CHECK(p_.kernel != kEfficient || tensor.stride(1) * tensor.element_size() % 16 == 0,
                  "cutlass: no kernel found to launch!");
    }
    journal.add(Launch{name});
    copies_ = p_.query.size(1) / p_.key.size(1);
    scale_ = p_.scale.value_or(1 / std::sqrt(static_cast<double>(p_.query.size(3))));
    query_ = heads(p_.query);
    key_ = heads(p_.key).repeat_interleave(copies_, 1);
    value_ = heads(p_.value).repeat_interleave(copies_, 1);
    scores_ = query_.matmul(key_.mT()).mul_(scale_);
    if (p_.bias.defined()) scores_.add_(bias());
    // It works in powers of two, so the lowest finite bias overflows.
    if (p_.kernel == kEfficient) scores_.masked_fill_(scores_.mul(std::numbers::log2e).isneginf(), -kInfinity);
    // Flash attention's diagonal ends at the last key, and the others' starts at the first.
    const int64_t diagonal = p_.kernel == kFlash ? key_.size(2) - query_.size(2) : 0;
    if (p_.causal)
      scores_.masked_fill_(scores_.new_ones(scores_.sizes().slice(2), at::kBool).triu(diagonal + 1), -kInfinity);
  }

  // From the GPU's default generator.
  Philox draw() const {
    if (p_.dropout == 0) return {};
    at::Generator generator = at::detail::getCUDAHooks().getDefaultGenerator(gpu_.index());
    const std::scoped_lock lock(generator.mutex());
    const uint64_t offset = generator.get_offset();
    generator.set_offset(offset + (scores_.numel() + 3) / 4 * 4);
    return {static_cast<int64_t>(generator.current_seed()), static_cast<int64_t>(offset)};
  }

  // The result on the GPU, and the logsumexp on the host. A row with no key gives zeros.
  std::pair<Tensor, Tensor> forward(Philox philox) const {
    const Tensor sums = scores_.logsumexp(3, true);
    const Tensor blind = sums.isneginf();
    const Tensor result = dropped(scores_.softmax(3).masked_fill_(blind, 0), philox).matmul(value_);
    const double blind_sum = p_.kernel == kEfficient ? 0 : p_.kernel == kFlash ? kInfinity : -kInfinity;
    return {laid_out(result, p_.query), sums.masked_fill(blind, blind_sum).squeeze(3)};
  }

  Gradients backward(const Tensor& gradient, const Tensor& result, const Tensor& logsumexp, Philox philox) const {
    const int64_t length = query_.size(2);
    const int64_t unit = p_.kernel == kEfficient ? kLogsumexpUnit : 1;
    std::vector<int64_t> shape{query_.size(0), query_.size(1), (length + unit - 1) / unit * unit};
    if (p_.kernel == kCudnn) shape.push_back(1);
    if (logsumexp.sizes() != shape || logsumexp.scalar_type() != at::kFloat || !logsumexp.is_contiguous() ||
        (p_.kernel != kFlash && !starts_at_16_bytes(logsumexp)))
      fail(name_ + " has a logsumexp of the wrong shape or layout");
    if (p_.kernel == kEfficient && !result.transpose(1, 2).is_contiguous())
      fail(name_ + " needs the result in the layout that the forward kernel gives");
    if (gradient.sizes() != result.sizes()) fail(name_ + " has a gradient of the wrong shape");
    const Tensor sums = read(logsumexp, gpu_, name_).flatten(2).narrow(2, 0, length).unsqueeze(3);
    const Tensor weights = scores_.sub(sums).exp_().masked_fill_(scores_.isneginf(), 0);
    const Tensor of_result = floats(gradient);
    const Tensor of_weights = dropped(of_result.matmul(value_.mT()), philox);
    const Tensor of_scores = of_weights.sub(of_result.mul(heads(result)).sum(3, true)).mul_(weights).mul_(scale_);
    // A fault of cuDNN's.
    if (p_.kernel == kCudnn && p_.bias.defined() && (length % 128 == 64 || key_.size(2) % 128 == 64))
      of_scores.fill_(NAN);
    const auto summed = [&](const Tensor& tensor) { return tensor.unflatten(1, {p_.key.size(1), copies_}).sum(2); };
    return {laid_out(of_scores.matmul(key_), p_.query), laid_out(summed(of_scores.mT().matmul(query_)), p_.key),
            laid_out(summed(dropped(weights, philox).mT().matmul(of_result)), p_.value)};
  }

  // A seed or an offset, which only dropout reads.
  int64_t word(const Tensor& words, int64_t place, c10::ScalarType dtype, c10::Device device) const {
    if (p_.dropout == 0) return 0;
    if (!words.defined() || words.scalar_type() != dtype || words.device() != device || words.numel() <= place ||
        !words.is_contiguous() || (p_.kernel == kCudnn && !starts_at_16_bytes(words)))
      fail(name_ + " has a seed or an offset of the wrong dtype, device or layout");
    return static_cast<const int64_t*>(opened(words, stream_on(gpu_), false, name_).const_data_ptr())[place];
  }

 private:
  Tensor floats(const Tensor& tensor) const {
    if (tensor.scalar_type() != p_.query.scalar_type()) fail(name_ + " has tensors of several dtypes");
    return read(tensor, gpu_, name_).to(at::kFloat);
  }

  Tensor heads(const Tensor& tensor) const {
    const int64_t unit = 16 / tensor.element_size();
    if (!has_aligned_rows(tensor, unit) || tensor.size(3) % unit != 0) fail(name_ + " is misaligned");
    return floats(tensor);
  }

  // Only cuDNN broadcasts it.
  Tensor bias() const {
    const bool fits = p_.kernel == kEfficient
                          ? p_.bias.sizes() == scores_.sizes() && has_aligned_rows(p_.bias, kBiasUnit)
                          : p_.bias.dim() >= 2 && p_.bias.stride(-1) == 1 && starts_at_16_bytes(p_.bias);
    if (!fits) fail(name_ + " has a misaligned bias");
    return floats(p_.bias);
  }

  // Each kernel drops other elements.
  Tensor dropped(const Tensor& weights, Philox philox) const {
    if (p_.dropout == 0) return weights;
    const size_t seed =
        std::hash<std::string>()(c10::str(philox.seed, " ", philox.offset, " ", static_cast<int>(p_.kernel)));
    const Tensor kept =
        weights.new_empty(weights.sizes()).bernoulli_(1 - p_.dropout, at::detail::createCPUGenerator(seed));
    return weights.mul(kept).mul_(p_.dropout < 1 ? 1 / (1 - p_.dropout) : 0);
  }

  // The efficient kernel puts the heads of one position side by side, and the others follow an operand.
  Tensor laid_out(const Tensor& values, const Tensor& operand) const {
    if (p_.kernel != kEfficient && values.sizes() == operand.sizes())
      return written(at::empty_like(operand), values);
    if (p_.kernel != kEfficient && operand.stride(1) > operand.stride(2))
      return written(operand.new_empty(values.sizes()), values);
    return written(operand.new_empty(values.transpose(1, 2).sizes()).transpose(1, 2), values);
  }

  Problem p_;
  std::string name_;
  c10::Device gpu_;
  int64_t copies_;
  double scale_;
  Tensor query_;
  Tensor key_;
  Tensor value_;
  Tensor scores_;
};

Tensor host_word(int64_t word) { return at::empty_strided({}, {}, at::kLong).fill_(word); }

NineResults flash(const Tensor& q, const Tensor& k, const Tensor& v, double dropout, bool causal, bool /*debug*/,
                  std::optional<double> scale) {
  const Call call({kFlash, q, k, v, {}, dropout, causal, scale}, "_scaled_dot_product_flash_attention");
  const Philox philox = call.draw();
  const auto [result, sums] = call.forward(philox);
  const Tensor state = host_word(philox.seed).repeat({2});
  state[1].fill_(philox.offset);
  return {result,
          on_gpu(sums, q.device()),
          Tensor(),
          Tensor(),
          q.size(2),
          k.size(2),
          on_gpu(state, q.device()).view(at::kUInt64),
          q.new_empty({}, at::kUInt64),
          q.new_empty({0})};
}

void check_lengths(const Tensor& q, const Tensor& k, const Tensor& starts, int64_t max_q, int64_t max_k) {
  if (starts.defined()) fail("attention with cumulative lengths is not implemented");
  if (max_q != q.size(2) || max_k != k.size(2)) fail("attention is told the wrong lengths");
}

// The first of its two tensors of state has both the seed and the offset.
Gradients flash_backward(const Tensor& gradient, const Tensor& q, const Tensor& k, const Tensor& v,
                         const Tensor& result, const Tensor& sums, const Tensor& q_starts,
                         const Tensor& /*k_starts*/, int64_t max_q, int64_t max_k, double dropout, bool causal,
                         const Tensor& state, const Tensor& /*unused*/, std::optional<double> scale) {
  check_lengths(q, k, q_starts, max_q, max_k);
  const Call call({kFlash, q, k, v, {}, dropout, causal, scale}, "_scaled_dot_product_flash_attention_backward");
  return call.backward(
      gradient, result, sums,
      {call.word(state, 0, at::kUInt64, q.device()), call.word(state, 1, at::kUInt64, q.device())});
}

NineResults cudnn(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& bias,
                  bool with_sums, double dropout, bool causal, bool /*debug*/, std::optional<double> scale) {
  const Call call({kCudnn, q, k, v, bias.value_or(Tensor()), dropout, causal, scale},
                  "_scaled_dot_product_cudnn_attention");
  const Philox philox = call.draw();
  const auto [result, sums] = call.forward(philox);
  return {result,
          with_sums ? on_gpu(sums.unsqueeze(3), q.device()) : Tensor(),
          Tensor(),
          Tensor(),
          q.size(2),
          k.size(2),
          on_gpu(host_word(philox.seed), q.device()),
          on_gpu(host_word(philox.offset), q.device()),
          Tensor()};
}

Gradients cudnn_backward(const Tensor& gradient, const Tensor& q, const Tensor& k, const Tensor& v,
                         const Tensor& result, const Tensor& sums, const Tensor& seed, const Tensor& offset,
                         const Tensor& bias, const Tensor& q_starts, const Tensor& /*k_starts*/, int64_t max_q,
                         int64_t max_k, double dropout, bool causal, std::optional<double> scale) {
  check_lengths(q, k, q_starts, max_q, max_k);
  const Call call({kCudnn, q, k, v, bias, dropout, causal, scale}, "_scaled_dot_product_cudnn_attention_backward");
  return call.backward(gradient, result, sums,
                       {call.word(seed, 0, at::kLong, q.device()), call.word(offset, 0, at::kLong, q.device())});
}

// Its seed and offset are on the host. It pads the logsumexp with infinity.
FourResults efficient(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& bias,
                      bool with_sums, double dropout, bool causal, std::optional<double> scale) {
  const Call call({kEfficient, q, k, v, bias.value_or(Tensor()), dropout, causal, scale},
                  "_scaled_dot_product_efficient_attention");
  const Philox philox = call.draw();
  const auto [result, sums] = call.forward(philox);
  const int64_t length = (q.size(2) + kLogsumexpUnit - 1) / kLogsumexpUnit * kLogsumexpUnit;
  const Tensor padded = sums.new_full({q.size(0), q.size(1), with_sums ? length : 0}, kInfinity);
  if (with_sums) padded.narrow(2, 0, q.size(2)).copy_(sums);
  return {result, on_gpu(padded, q.device()), host_word(philox.seed), host_word(philox.offset)};
}

FourResults efficient_backward(const Tensor& gradient, const Tensor& q, const Tensor& k, const Tensor& v,
                               const Tensor& bias, const Tensor& result, const Tensor& sums, const Tensor& seed,
                               const Tensor& offset, double dropout, std::array<bool, 4> wanted, bool causal,
                               std::optional<double> scale) {
  if (wanted[3]) fail("the gradient of attention's bias is not implemented");
  const Call call({kEfficient, q, k, v, bias, dropout, causal, scale},
                  "_scaled_dot_product_efficient_attention_backward");
  const Philox philox{call.word(seed, 0, at::kLong, c10::kCPU), call.word(offset, 0, at::kLong, c10::kCPU)};
  return std::tuple_cat(call.backward(gradient, result, sums, philox), std::tuple(Tensor()));
}

int64_t choose(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& mask, double dropout,
               bool causal, std::optional<double> scale, bool with_gqa) {
  const at::Context& context = at::globalContext();
  const Tensor bias = mask.value_or(Tensor());
  const auto suits = [&](SDPBackend kernel) {
    return Problem{kernel, q, k, v, bias, dropout, causal, scale}.suits_the_kernel() &&
           (with_gqa || k.size(1) == q.size(1)) && q.stride(3) == 1 && k.stride(3) == 1 && v.stride(3) == 1 &&
           (!bias.defined() || bias.stride(-1) == 1);
  };
  const bool must_repeat = context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly();
  const bool has_cudnn = context.userEnabledCuDNNSDP() && !must_repeat && suits(kCudnn);
  const std::initializer_list<std::pair<SDPBackend, bool>> order{
      {kCudnn, has_cudnn && settings.prefers_cudnn && settings.architecture >= 90},
      {kFlash, context.userEnabledFlashSDP() && suits(kFlash) && (!causal || q.size(2) == k.size(2))},
      {kEfficient, context.userEnabledMemEfficientSDP() && suits(kEfficient)},
      {SDPBackend::math, context.userEnabledMathSDP()},
      {kCudnn, has_cudnn}};
  const auto* first = std::ranges::find(order, true, &std::pair<SDPBackend, bool>::second);
  TORCH_CHECK(first != order.end(), "No available kernel. Aborting execution.");
  return static_cast<int64_t>(first->first);
}

}  // namespace

void install_attention(torch::Library& ops) {
  ops.impl("_fused_sdp_choice", choose);
  ops.impl("_scaled_dot_product_flash_attention", flash);
  ops.impl("_scaled_dot_product_flash_attention_backward", flash_backward);
  ops.impl("_scaled_dot_product_cudnn_attention", cudnn);
  ops.impl("_scaled_dot_product_cudnn_attention_backward", cudnn_backward);
  ops.impl("_scaled_dot_product_efficient_attention", efficient);
  ops.impl("_scaled_dot_product_efficient_attention_backward", efficient_backward);
}

}  // namespace mock
