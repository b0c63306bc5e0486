// Calls any ATen op through the dispatcher.
#include <unordered_set>

#include "runtime/kernel.h"

namespace plait {
namespace {

// Many kernels assume the layout that eager PyTorch would have given them, which a shard need not have.
bool takes_any_strides(const Call& call) {
  static const std::unordered_set<std::string_view> flexible{"mm",
                                                             "bmm",
                                                             "addmm",
                                                             "baddbmm",
                                                             "mv",
                                                             "cat",
                                                             "sum",
                                                             "mean",
                                                             "amax",
                                                             "amin",
                                                             "any",
                                                             "all",
                                                             "zeros_like",
                                                             "ones_like",
                                                             "full_like",
                                                             "masked_fill",
                                                             "index",
                                                             "gather",
                                                             "index_select",
                                                             "embedding",
                                                             "embedding_dense_backward",
                                                             "convolution",
                                                             "convolution_backward",
                                                             "nll_loss_backward"};
  return call.pointwise || flexible.contains(op_family(call.op));
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

c10::IValue constant(const Attribute& attribute, const c10::TypePtr& type) {
  if (const auto* flag = std::get_if<bool>(&attribute)) return *flag;
  if (const auto* whole = std::get_if<int64_t>(&attribute)) return *whole;
  if (const auto* real = std::get_if<double>(&attribute)) return *real;
  if (const auto* number = std::get_if<std::complex<double>>(&attribute)) return c10::complex<double>(*number);
  if (const auto* text = std::get_if<std::string>(&attribute)) return *text;
  if (const auto* dtype = std::get_if<DType>(&attribute)) return to_torch(*dtype);
  if (const auto* reals = std::get_if<std::vector<double>>(&attribute)) return *reals;
  const auto* list = std::get_if<Shape>(&attribute);
  if (list == nullptr) return {};
  if (*type != *c10::ListType::ofBools()) return *list;
  c10::List<bool> flags;
  for (const int64_t flag : *list) flags.push_back(flag != 0);
  return flags;
}

// Few of a GPU's kernels take a CPU tensor for a number.
c10::IValue number_on(Stream& stream, const c10::IValue& number) {
  if (!number.isTensor() || number.toTensor().device() == stream.place() ||
      number.toTensor().unsafeGetTensorImpl()->is_wrapped_number())
    return number;
  return stream.empty({}, number.toTensor().scalar_type()).fill_(number.toTensor().item());
}

class AtenKernel {
 public:
  AtenKernel(const CallPtr& call, bool takes_channels_last)
      : call_(call),
        op_(aten_op(*call)),
        any_strides_(takes_any_strides(*call)),
        takes_channels_last_(takes_channels_last) {
    for (const c10::Argument& formal : op_.schema().arguments()) {
      const Argument* given = call->find(formal.name());
      const c10::TypePtr type = without_optional(formal.type());
      if (given == nullptr) {
        constants_.push_back(formal.default_value().value_or(c10::IValue()));
        continue;
      }
      constants_.push_back(constant(given->value, type));
      if (!constants_.back().isNone() || std::holds_alternative<std::monostate>(given->value)) continue;
      const bool optional_items = *type == *c10::ListType::ofOptionalTensors();
      variables_.push_back({constants_.size() - 1, given, type->kind() == c10::TypeKind::ListType, optional_items});
    }
  }

  void operator()(Frame& frame) const {
    const auto is_image = [](const at::Tensor& tensor) { return tensor.dim() == 4; };
    const bool by_pixel = takes_channels_last_ && std::ranges::any_of(frame.operands, [](const at::Tensor& tensor) {
                            return tensor.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
                          });
    for (at::Tensor& operand : frame.operands) {
      if (!any_strides_)
        operand = operand.contiguous(by_pixel && is_image(operand) ? at::MemoryFormat::ChannelsLast
                                                                   : at::MemoryFormat::Contiguous);
    }
    torch::jit::Stack stack = constants_;
    for (const Variable& variable : variables_) stack[variable.position] = value_of(variable, frame);
    op_.callBoxed(stack);

    size_t next = 0;
    for (c10::IValue& returned : stack) {
      if (returned.isTensorList()) {
        for (const at::Tensor& tensor : returned.toTensorVector()) frame.results[next++] = tensor;
      } else {
        frame.results[next++] = returned.isTensor() ? std::move(returned).toTensor() : at::Tensor();
      }
    }
    for (const Variable& variable : variables_) collect_written(*variable.argument, frame);
  }

 private:
  // An argument that differs from run to run, or from device to device.
  struct Variable {
    size_t position;
    const Argument* argument;
    bool is_list;
    bool optional_items;
  };

  static c10::IValue value_of(const Variable& variable, Frame& frame) {
    const Attribute& attribute = variable.argument->value;
    if (const auto* operand = std::get_if<Operand>(&attribute)) {
      return operand->index < 0 ? at::Tensor() : frame.operands[operand->index];
    }
    if (const auto* lifted = std::get_if<Lifted>(&attribute))
      return number_on(frame.stream, frame.scalars[lifted->index]);
    if (const auto* local = std::get_if<LocalSizes>(&attribute)) {
      const Shape sizes = local_shape(local->sharding, local->sizes, frame.device);
      return variable.is_list ? c10::IValue(sizes) : c10::IValue(sizes[0]);
    }
    if (std::holds_alternative<Fresh>(attribute)) {
      const int result = variable.argument->written_result;
      return frame.results[result] = frame.new_result(result);
    }
    if (variable.optional_items) {
      c10::List<std::optional<at::Tensor>> list;
      for (const Operand item : std::get<Operands>(attribute)) {
        list.push_back(item.index < 0 ? std::nullopt : std::optional(frame.operands[item.index]));
      }
      return list;
    }
    c10::List<at::Tensor> list;
    for (const Operand item : std::get<Operands>(attribute)) list.push_back(frame.operands[item.index]);
    return list;
  }

  static void collect_written(const Argument& argument, Frame& frame) {
    int result = argument.written_result;
    if (result < 0) return;
    if (const auto* one = std::get_if<Operand>(&argument.value)) frame.results[result] = frame.operands[one->index];
    if (const auto* list = std::get_if<Operands>(&argument.value)) {
      for (const Operand item : *list) frame.results[result++] = frame.operands[item.index];
    }
  }

  CallPtr call_;
  c10::OperatorHandle op_;
  bool any_strides_;
  bool takes_channels_last_;
  torch::jit::Stack constants_;
  std::vector<Variable> variables_;
};

}  // namespace

c10::OperatorHandle aten_op(const Call& call) {
  const size_t dot = call.op.find('.');
  const std::string overload = dot == std::string::npos ? "" : call.op.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(call.op.substr(0, dot).c_str(), overload.c_str());
}

Kernel aten_kernel(const Node& node, bool takes_channels_last) {
  return AtenKernel(node.call, takes_channels_last);
}

}  // namespace plait
