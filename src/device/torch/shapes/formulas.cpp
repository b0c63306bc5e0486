// Result types that are written out, op by op.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/avg_pool2d_backward_meta_dispatch.h>
#include <ATen/ops/avg_pool2d_meta_dispatch.h>
#include <ATen/ops/cat_meta_dispatch.h>
#include <ATen/ops/max_pool2d_with_indices_backward_meta_dispatch.h>
#include <ATen/ops/max_pool2d_with_indices_meta_dispatch.h>

#include <unordered_map>

#include "base/shape.h"
#include "device/torch/shapes/shapes.h"

namespace plait {
namespace {

using torch::jit::Stack;
using Returns = std::optional<Stack>;
using Formula = Returns (*)(const c10::OperatorHandle&, const NamedArguments&);

at::Tensor like(const at::Tensor& tensor, at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return tensor.defined() ? new_meta(tensor.sizes(), tensor.scalar_type(), format) : tensor;
}

// ATen's Meta kernel in C++, which Python replaces in the dispatcher.
template <auto function>
Returns in_cpp(const c10::OperatorHandle& op, const NamedArguments& arguments) {
  Stack returns = arguments.all();
  try {
    c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(function)).callBoxed(op, {}, &returns);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  return returns;
}

// Channels-last if the input or the weight is. A 1-D convolution runs as a 2-D one, on a contiguous input.
at::Tensor in_convolution_format(Shape sizes, const NamedArguments& arguments) {
  const at::Tensor input = arguments.tensor("input");
  const at::Tensor weight = arguments.tensor("weight");
  if (input.dim() == 3) {
    sizes.insert(sizes.begin() + 2, 1);
    return new_meta(sizes, input.scalar_type(), weight.unsqueeze(2).suggest_memory_format()).squeeze(2);
  }
  const bool is_plain = input.suggest_memory_format() == at::MemoryFormat::Contiguous;
  return new_meta(sizes, input.scalar_type(), (is_plain ? weight : input).suggest_memory_format());
}

Returns convolution(const c10::OperatorHandle& /*op*/, const NamedArguments& arguments) {
  const at::Tensor input = arguments.tensor("input");
  const at::Tensor weight = arguments.tensor("weight");
  const at::Tensor bias = arguments.tensor("bias");
  const int64_t groups = arguments["groups"].toInt();
  const bool transposed = arguments["transposed"].toBool();
  if (input.dim() < 3 || input.dim() > 5 || weight.dim() != input.dim() || input.numel() == 0 ||
      weight.numel() == 0 || weight.dtype() != input.dtype() || groups < 1 || weight.size(0) % groups != 0) {
    return std::nullopt;
  }
  const int64_t channels = transposed ? weight.size(1) * groups : weight.size(0);
  if (input.size(1) != (transposed ? weight.size(0) : weight.size(1) * groups)) return std::nullopt;
  if (bias.defined() && (bias.sizes() != Shape{channels} || bias.dtype() != input.dtype())) return std::nullopt;

  Shape sizes{input.size(0), channels};
  for (int64_t d = 2; d < input.dim(); ++d) {
    // A list of one stands for all dimensions. Any other wrong length gives what no argument may be.
    const auto along = [&](const char* name) {
      const Shape list = arguments.integers(name);
      return list.size() == 1 ? list[0] : (std::ssize(list) == input.dim() - 2 ? list[d - 2] : -1);
    };
    const int64_t stride = along("stride");
    const int64_t padding = along("padding");
    const int64_t dilation = along("dilation");
    const int64_t extra = along("output_padding");
    if (stride < 1 || dilation < 1 || padding < 0 || extra < 0 || extra >= std::max(stride, dilation))
      return std::nullopt;
    const int64_t span = dilation * (weight.size(d) - 1) + 1;
    const int64_t slack = input.size(d) + 2 * padding - span;
    sizes.push_back(transposed ? (input.size(d) - 1) * stride - 2 * padding + span + extra : slack / stride + 1);
    if (transposed ? sizes.back() < 1 : slack < 0) return std::nullopt;
  }
  return Stack{in_convolution_format(sizes, arguments)};
}

Returns convolution_backward(const c10::OperatorHandle& /*op*/, const NamedArguments& arguments) {
  const at::Tensor gradient = arguments.tensor("grad_output");
  const at::Tensor input = arguments.tensor("input");
  const at::Tensor weight = arguments.tensor("weight");
  if (input.dim() < 3 || gradient.dim() != input.dim() || weight.dim() != input.dim()) return std::nullopt;
  return Stack{in_convolution_format(input.sizes().vec(), arguments),
               in_convolution_format(weight.sizes().vec(), arguments),
               new_meta({gradient.size(1)}, gradient.scalar_type())};
}

Returns group_norm(const c10::OperatorHandle& /*op*/, const NamedArguments& arguments) {
  const at::Tensor input = arguments.tensor("input");
  const int64_t rows = arguments["N"].toInt();
  const int64_t channels = arguments["C"].toInt();
  const int64_t groups = arguments["group"].toInt();
  if (!input.is_floating_point() || groups < 1 || channels % groups != 0 ||
      input.numel() != rows * channels * arguments["HxW"].toInt()) {
    return std::nullopt;
  }
  for (const at::Tensor& parameter : {arguments.tensor("weight"), arguments.tensor("bias")}) {
    if (parameter.defined() && (parameter.numel() != channels || parameter.dtype() != input.dtype()))
      return std::nullopt;
  }
  const at::Tensor statistic = new_meta({rows, groups}, input.scalar_type());
  return Stack{like(input, input.suggest_memory_format()), statistic, statistic};
}

// Of a batch norm or a group norm. A GPU's statistics have dtypes that the CPU's kernels would refuse.
Returns channel_norm_backward(const c10::OperatorHandle& /*op*/, const NamedArguments& arguments) {
  const at::Tensor input = arguments.tensor("input");
  const at::Tensor weight = arguments.tensor("weight");
  if (input.dim() < 2) return std::nullopt;
  const at::Tensor by_channel = new_meta({input.size(1)}, (weight.defined() ? weight : input).scalar_type());
  return Stack{like(input, input.suggest_memory_format()), by_channel, by_channel};
}

Returns layer_norm_backward(const c10::OperatorHandle& /*op*/, const NamedArguments& arguments) {
  return Stack{like(arguments.tensor("input")), like(arguments.tensor("weight")), like(arguments.tensor("bias"))};
}

// Accelerators count integers too, and models rely on that.
Returns histogram(const c10::OperatorHandle& /*op*/, const NamedArguments& arguments) {
  const at::Tensor self = arguments.tensor("self");
  const int64_t bins = arguments["bins"].toInt();
  if (bins <= 0 || self.is_complex() || self.scalar_type() == at::kBool) return std::nullopt;
  return Stack{new_meta({bins}, self.scalar_type())};
}

// ATen's Meta kernel takes bfloat16 alone.
Returns grouped_mm(const c10::OperatorHandle& /*op*/, const NamedArguments& arguments) {
  const at::Tensor a = arguments.tensor("self");
  const at::Tensor b = arguments.tensor("mat2");
  const at::Tensor offsets = arguments.tensor("offs");
  const auto is_matrices = [](const at::Tensor& x) { return x.dim() == 2 || x.dim() == 3; };
  if (!is_matrices(a) || !is_matrices(b) || a.size(-1) != b.size(-2) || a.dtype() != b.dtype() ||
      offsets.defined() == (a.dim() + b.dim() == 6) || !arguments["out_dtype"].isNone()) {
    return std::nullopt;
  }
  if (a.dim() != b.dim()) return Stack{new_meta({a.size(-2), b.size(-1)}, a.scalar_type())};
  return Stack{new_meta({(a.dim() == 3 ? a : offsets).size(0), a.size(-2), b.size(-1)}, a.scalar_type())};
}

Returns nothing(const c10::OperatorHandle& op, const NamedArguments& /*arguments*/) {
  return op.schema().returns().empty() ? Returns(Stack{}) : std::nullopt;
}

Returns self(const c10::OperatorHandle& /*op*/, const NamedArguments& arguments) {
  return Stack{arguments["self"]};
}

Returns like_self(const c10::OperatorHandle& /*op*/, const NamedArguments& arguments) {
  return Stack{like(arguments.tensor("self"))};
}

}  // namespace

Returns types_by_formula(const c10::OperatorHandle& op, const OpTraits& traits, const NamedArguments& arguments) {
  static const std::unordered_map<std::string, Formula> formulas{
      {"convolution", convolution},
      {"convolution_backward", convolution_backward},
      {"native_group_norm", group_norm},
      {"native_group_norm_backward", channel_norm_backward},
      {"native_batch_norm_backward", channel_norm_backward},
      {"native_layer_norm_backward", layer_norm_backward},
      {"histc", histogram},
      {"_grouped_mm", grouped_mm},
      {"cat", in_cpp<&at::meta::cat>},
      {"max_pool2d_with_indices", in_cpp<&at::meta::max_pool2d_with_indices>},
      {"max_pool2d_with_indices_backward", in_cpp<&at::meta::max_pool2d_with_indices_backward>},
      {"avg_pool2d", in_cpp<&at::meta::avg_pool2d>},
      {"avg_pool2d_backward", in_cpp<&at::meta::avg_pool2d_backward>},
      {"_fused_adam", nothing},
      {"_fused_adamw", nothing},
      {"_fused_adagrad", nothing},
      {"_fused_sgd", nothing},
      {"_cummax_helper", nothing},
      {"_cummin_helper", nothing},
      {"_amp_update_scale", self},
      {"_logcumsumexp", like_self},
  };
  const auto found = formulas.find(traits.family);
  const bool has_out = std::ranges::any_of(traits.arguments, &OpTraits::Argument::out);
  return found == formulas.end() || has_out ? std::nullopt : found->second(op, arguments);
}

}  // namespace plait
