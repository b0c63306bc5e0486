// Finds an op's result types by trying the CPU's kernel on stand-ins.
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <unordered_map>

#include "base/shape.h"
#include "device/torch/infer.h"
#include "device/torch/shapes/shapes.h"

namespace plait {
namespace {

using torch::jit::Stack;

// The ops besides the pointwise ones whose results' sizes are each 0, 1 or one of the sizes given, each with its
// argument that holds sizes, if it has one.
const std::unordered_map<std::string, std::string>& size_keeping_ops() {
  static const auto ops = [] {
    std::unordered_map<std::string, std::string> made{{"native_layer_norm", "normalized_shape"},
                                                      {"embedding_dense_backward", "num_weights"},
                                                      {"_adaptive_avg_pool2d", "output_size"},
                                                      {"topk", "k"}};
    const auto add = [&](std::initializer_list<const char*> families) {
      for (const char* family : families) made.emplace(family, "");
    };
    add({"zeros_like", "ones_like", "full_like", "masked_fill", "floor_divide", "rsub", "_assert_async"});
    add({"hardswish", "log_sigmoid_forward", "_prelu_kernel", "_prelu_kernel_backward", "elu_backward",
         "hardsigmoid_backward", "hardswish_backward", "hardtanh_backward", "leaky_relu_backward",
         "log_sigmoid_backward", "mish_backward", "softplus_backward"});
    add({"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"});
    add({"sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "all", "any", "var", "std", "var_mean",
         "std_mean", "linalg_vector_norm", "norm", "cumsum", "sort"});
    add({"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"});
    add({"native_batch_norm", "_native_batch_norm_legit", "_weight_norm_interface",
         "_weight_norm_interface_backward", "_adaptive_avg_pool2d_backward"});
    add({"nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward", "mse_loss",
         "mse_loss_backward", "smooth_l1_loss", "smooth_l1_loss_backward", "huber_loss", "huber_loss_backward",
         "binary_cross_entropy", "binary_cross_entropy_backward"});
    add({"embedding", "index", "index_select", "index_add", "index_fill", "_index_put_impl", "gather", "scatter",
         "scatter_add", "tril", "triu", "flip", "roll"});
    return made;
  }();
  return ops;
}

// Dense strides for `sizes`, in the order of those of `model`. What it repeats stays repeated.
Shape strides_like(const at::Tensor& model, const Shape& sizes) {
  Shape order = iota(sizes.size());
  std::ranges::reverse(order);
  std::ranges::stable_sort(order, {}, [&](int64_t d) { return std::pair{model.stride(d), model.size(d) > 1}; });
  Shape strides(sizes.size());
  int64_t step = 1;
  for (const int64_t d : order) {
    if (model.stride(d) == 0) continue;
    strides[d] = step;
    step *= std::max<int64_t>(sizes[d], 1);
  }
  return strides;
}

// The stand-ins' values mean nothing to the user, and nor do warnings about them.
class Silence final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

class Trial {
 public:
  // `sizes` is sorted, and each stands for its index. If it is empty, each size stands for itself.
  Trial(const c10::OperatorHandle& op, const OpTraits& traits, Shape sizes)
      : op_(op), traits_(traits), sizes_(std::move(sizes)) {}

  std::optional<Stack> run(const NamedArguments& named, const std::string& size_argument) const {
    const Stack& arguments = named.all();
    Silence silence;
    const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    try {
      Stack given;
      for (size_t i = 0; i < arguments.size(); ++i) {
        const std::string& name = op_.schema().arguments()[i].name();
        given.push_back(stand_in(arguments[i], name));
        if (name != size_argument) continue;
        const Shape sizes = shrunk(named.integers(name));
        given.back() = arguments[i].isInt() ? c10::IValue(sizes[0]) : c10::IValue(sizes);
      }
      Stack returns = given;
      op_.callBoxed(returns);
      for (c10::IValue& returned : returns)
        returned = map_tensors(returned, [&](const auto& t) { return grown(t); });
      for (size_t i = 0; i < arguments.size(); ++i) {
        if (!traits_.arguments[i].written || !arguments[i].isTensor() || !arguments[i].toTensor().defined())
          continue;
        const at::Tensor& target = arguments[i].toTensor();
        const at::Tensor after = grown(given[i].toTensor());
        if (after.sizes() != target.sizes())
          target.unsafeGetTensorImpl()->set_sizes_and_strides(after.sizes(), after.strides());
      }
      return returns;
    } catch (const std::exception&) {
      return std::nullopt;
    }
  }

 private:
  template <typename Function>
  static c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
    if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    c10::impl::GenericList items(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) items.push_back(map_tensors(item, function));
    return items;
  }

  int64_t shrunk(int64_t size) const {
    return sizes_.empty() || size < 0 ? size : std::ranges::lower_bound(sizes_, size) - sizes_.begin();
  }

  Shape shrunk(Shape sizes) const {
    for (int64_t& size : sizes) size = shrunk(size);
    return sizes;
  }

  // Zero is always a good index, and one a good divisor.
  c10::IValue stand_in(const c10::IValue& value, const std::string& name) const {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    const bool holds_indices = name == "index" || name == "indices" || name == "target";
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_meta()) return tensor;
      const Shape sizes = shrunk(tensor.sizes().vec());
      const at::Tensor made =
          at::detail::empty_strided_cpu(sizes, strides_like(tensor, sizes), tensor.scalar_type());
      return made.fill_(holds_indices ? 0 : 1);
    });
  }

  at::Tensor grown(const at::Tensor& tensor) const {
    Shape sizes = tensor.sizes().vec();
    for (int64_t& size : sizes) size = sizes_.empty() ? size : sizes_.at(size);
    return at::detail::empty_strided_meta(sizes, strides_like(tensor, sizes), tensor.scalar_type());
  }

  const c10::OperatorHandle& op_;
  const OpTraits& traits_;
  Shape sizes_;
};

}  // namespace

std::optional<Stack> types_in_miniature(const c10::OperatorHandle& op, const OpTraits& traits,
                                        const NamedArguments& arguments) {
  const auto listed = size_keeping_ops().find(traits.family);
  if (listed == size_keeping_ops().end() && !traits.pointwise) return std::nullopt;
  // The number of elements that a mask selects is no size of its own.
  bool has_mask = false;
  for_each_tensor(arguments["indices"], [&](const at::Tensor& index) {
    has_mask |= index.defined() && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
  });
  if (has_mask) return std::nullopt;

  const std::string size_argument = listed == size_keeping_ops().end() ? "" : listed->second;
  Shape sizes{0, 1};
  const auto add = [&](c10::IntArrayRef more) { sizes.insert(sizes.end(), more.begin(), more.end()); };
  for (const c10::IValue& argument : arguments.all()) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.defined()) add(tensor.sizes());
    });
  }
  add(arguments.integers(size_argument));
  std::erase_if(sizes, [](int64_t size) { return size < 0; });
  std::ranges::sort(sizes);
  sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());
  return Trial(op, traits, std::move(sizes)).run(arguments, size_argument);
}

std::optional<Stack> types_at_full_size(const c10::OperatorHandle& op, const OpTraits& traits,
                                        const NamedArguments& arguments) {
  return Trial(op, traits, {}).run(arguments, "");
}

}  // namespace plait
