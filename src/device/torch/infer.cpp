#include "device/torch/infer.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "device/record/recorder.h"
#include "device/torch/result_types.h"

namespace plait {
namespace {

std::optional<Attribute> to_attribute(const c10::IValue& value) {
  if (value.isNone() || value.isDevice()) return Attribute();
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isComplexDouble()) return std::complex<double>(value.toComplexDouble());
  if (value.isString()) return value.toStringRef();
  if (value.isDoubleList()) return value.toDoubleVector();
  if (!value.isList()) return std::nullopt;
  Shape items;
  for (const c10::IValue& item : value.toListRef()) {
    if (!item.isInt() && !item.isBool()) return std::nullopt;
    items.push_back(item.isInt() ? item.toInt() : static_cast<int64_t>(item.toBool()));
  }
  return items;
}

at::Tensor on_meta(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

c10::IValue list_on_meta(const c10::IValue& list) {
  c10::impl::GenericList items(list.toList().elementType());
  for (const c10::IValue& item : list.toListRef())
    items.push_back(item.isTensor() ? on_meta(item.toTensor()) : item);
  return items;
}

LayoutPtr layout_of(const at::Tensor& meta) {
  return meta.defined() ? layout_like(meta) : std::make_shared<Layout>();
}

class Inference {
 public:
  Inference(const c10::OperatorHandle& op, const OpTraits& traits, c10::ArrayRef<c10::IValue> arguments)
      : op_(op), traits_(traits), arguments_(arguments), call_{traits.name, {}, traits.pointwise} {}

  std::optional<Signature> run() {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (!add_argument(i)) return std::nullopt;
    }
    const NamedArguments named(op_.schema(), meta_arguments_);
    std::optional<torch::jit::Stack> returns = result_types(op_, traits_, named);
    if (!returns) return std::nullopt;
    for (size_t r = 0; r < returns->size(); ++r) add_return(r, (*returns)[r]);
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (!traits_.arguments[i].written && !secretly_writes(traits_.family, named, call_.arguments[i].name))
        continue;
      if (!add_written(i)) return std::nullopt;
    }
    signature_.call = std::make_shared<Call>(std::move(call_));
    if (const auto& bounds_of = op_info(traits_.family).index_bounds) find_bounds(bounds_of);
    return std::move(signature_);
  }

 private:
  // With an empty tensor in the call, PyTorch may not look at the indices.
  void find_bounds(const decltype(OpInfo::index_bounds)& bounds_of) {
    Graph graph;
    Node node{signature_.call};
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const Attribute& attribute = signature_.call->arguments[i].value;
      if (!std::holds_alternative<Operand>(attribute) && !std::holds_alternative<Operands>(attribute)) continue;
      for_each_tensor(arguments_[i], [&](const at::Tensor& tensor) {
        if (tensor.defined()) node.operands.push_back(graph.add_value({type_of(tensor)}));
      });
    }
    for (const LayoutPtr& result : signature_.results) node.results.push_back(graph.add_value({result->type}));
    if (std::ranges::none_of(graph.values, [](const Value& value) { return product(value.type.shape) == 0; }))
      signature_.bounds = bounds_of(Op(graph, node));
    std::erase_if(signature_.bounds, [](const IndexBounds& bounds) { return bounds.operand < 0; });
  }

  bool add_argument(size_t i) {
    const c10::IValue& value = arguments_[i];
    const OpTraits::Argument& about = traits_.arguments[i];
    c10::IValue meta = value;
    std::optional<Attribute> attribute;
    if (value.isTensor() && !value.toTensor().defined()) {
      attribute = Operand{-1};
    } else if (value.isTensor() ? traits_.lifts_tensor(i, value.toTensor()) : about.lifted && value.isScalar()) {
      attribute = Lifted{scalar_count_++,
                         from_torch(value.isTensor() ? value.toTensor().scalar_type() : value.toScalar().type())};
    } else if (value.isTensor()) {
      attribute = about.out ? Attribute(Fresh{}) : Operand{operand_count_++};
      meta = on_meta(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      Operands list;
      for_each_tensor(value,
                      [&](const at::Tensor& item) { list.push_back({item.defined() ? operand_count_++ : -1}); });
      if (!about.out) attribute = list;
      meta = list_on_meta(value);
    } else {
      attribute = to_attribute(value);
      if (value.isDevice()) meta = c10::Device(c10::kMeta);
    }
    if (!attribute) return false;
    call_.arguments.push_back({op_.schema().arguments()[i].name(), std::move(*attribute)});
    meta_arguments_.push_back(std::move(meta));
    return true;
  }

  void add_return(size_t r, const c10::IValue& returned) {
    const c10::AliasInfo* alias = op_.schema().returns()[r].alias_info();
    for (size_t i = 0; alias != nullptr && i < arguments_.size(); ++i) {
      const c10::AliasInfo* own = op_.schema().arguments()[i].alias_info();
      if (own == nullptr || own->beforeSets() != alias->beforeSets()) continue;
      call_.arguments[i].written_result = static_cast<int>(signature_.results.size());
    }
    if (returned.isNone()) signature_.results.push_back(layout_of({}));
    for_each_tensor(returned, [&](const at::Tensor& tensor) { signature_.results.push_back(layout_of(tensor)); });
    signature_.return_lengths.push_back(returned.isList() ? static_cast<int>(returned.toListRef().size()) : -1);
  }

  bool add_written(size_t i) {
    Argument& argument = call_.arguments[i];
    const c10::IValue& meta = meta_arguments_[i];
    if (meta.isNone() || (meta.isTensor() && !meta.toTensor().defined())) return true;
    // Some Meta kernels resize `self` where the real ones refuse to broadcast it.
    if (meta.isTensor() && !traits_.arguments[i].out &&
        meta.toTensor().sizes() != arguments_[i].toTensor().sizes()) {
      return false;
    }
    if (argument.written_result >= 0) {
      signature_.results[argument.written_result] = layout_of(meta.toTensor());
    } else if (!meta.isList() || !meta.toListRef().empty()) {
      argument.written_result = static_cast<int>(signature_.results.size());
      for_each_tensor(meta, [&](const at::Tensor& tensor) { signature_.results.push_back(layout_of(tensor)); });
    }
    return true;
  }

  const c10::OperatorHandle& op_;
  const OpTraits& traits_;
  c10::ArrayRef<c10::IValue> arguments_;
  torch::jit::Stack meta_arguments_;
  Call call_;
  Signature signature_;
  int operand_count_ = 0;
  int scalar_count_ = 0;
};

}  // namespace

Signature infer_signature(const c10::OperatorHandle& op, const OpTraits& traits,
                          c10::ArrayRef<c10::IValue> arguments) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return Inference(op, traits, arguments).run().value_or(Signature{});
}

}  // namespace plait
