// Graphs as text. parser.h describes the format.
#include <algorithm>
#include <array>
#include <charconv>

#include "base/message.h"
#include "ir/graph.h"

namespace plait {
namespace {

std::string reference(ValueId id) { return concat("%", id); }

std::string in_quotes(const std::string& text) {
  std::string out = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || c == '\n') out += '\\';
    out += c == '\n' ? 'n' : c;
  }
  return out + '"';
}

// The shortest text that reads back as the same number, and not as an integer.
std::string real(double number) {
  std::array<char, 32> digits{};
  const std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string dtype_name(DType dtype) {
  return is_named(dtype) ? to_string(dtype) : concat("dtype", static_cast<int>(dtype));
}

class Printer {
 public:
  explicit Printer(const Graph& graph) : graph_(graph) {}

  std::string whole_graph() {
    std::string text;
    for (const ValueId input : graph_.inputs) text += definition(input) + " = input\n";
    for (int n = 0; n < std::ssize(graph_.nodes); ++n) {
      text += statement(graph_.nodes[n]);
      text += flags(graph_.nodes[n], n) + "\n";
    }
    text += concat(graph_.outputs.empty() ? "return" : "return ", join(graph_.outputs, ", ", reference), "\n");
    std::string orders;
    for (size_t i = 0; i < orders_.size(); ++i)
      orders += concat("order @", i, " = ", bracketed(orders_[i]->device_at), "\n");
    return orders + text;
  }

  std::string statement(const Node& node) {
    const std::string results = join(node.results, ", ", [&](ValueId id) { return definition(id); });
    const std::string arguments = join(node.call->arguments, ", ", [&](const Argument& argument) {
      const bool is_self = argument.name == "self" && &argument == node.call->arguments.data() &&
                           std::holds_alternative<Operand>(argument.value);
      std::string text = is_self ? "" : argument.name + "=";
      text += std::visit([&](const auto& value) { return attribute(node, value); }, argument.value);
      if (argument.written_result >= 0) text += '!';
      return argument.written_result > 0 ? concat(text, argument.written_result) : text;
    });
    return concat(results, results.empty() ? "" : " = ", node.call->op, "(", arguments, ")");
  }

 private:
  std::string axis(const Axis& axis) {
    std::string digit = concat(axis.size, ":", axis.stride);
    if (axis.order == nullptr) return digit;
    if (std::ranges::count(orders_, axis.order) == 0) orders_.push_back(axis.order);
    return concat(digit, "@", std::ranges::find(orders_, axis.order) - orders_.begin());
  }

  std::string axes(const Axes& axes) {
    return concat("{", join(axes, ",", [&](const Axis& each) { return axis(each); }), "}");
  }

  std::string tiling(const Tiling& tiling) {
    if (tiling.empty()) return "_";
    return join(tiling, "*",
                [&](const SubDim& part) { return concat(part.size, part.axes.empty() ? "" : axes(part.axes)); });
  }

  std::string sharding(const Sharding& sharding) {
    std::string text = concat("[", join(sharding.dims, ", ", [&](const Tiling& dim) { return tiling(dim); }), "]");
    if (!sharding.stage.is_everywhere()) text += concat(" at ", sharding.stage.index, axes(sharding.stage.axes));
    if (!sharding.partial.empty()) text += concat(" ", to_string(sharding.reduction), axes(sharding.partial));
    return text;
  }

  std::string definition(ValueId id) {
    const Value& value = graph_.values[id];
    std::string text = concat(reference(id), ": ", dtype_name(value.type.dtype), bracketed(value.type.shape));
    if (value.sharding != Sharding{}) text += " " + sharding(value.sharding);
    if (value.parameter) text += " parameter";
    if (value.per_device) text += " per_device";
    if (value.on_host) text += " on_host";
    if (value.constraint) {
      text += " constraint(" + sharding(value.constraint->sharding);
      if (!value.constraint->data_axes.empty()) text += ", data=" + axes(value.constraint->data_axes);
      text += value.constraint->open ? ", open)" : ")";
    }
    if (value.annotated_at != Location::unknown) text += " line=" + in_quotes(to_string(value.annotated_at));
    return text;
  }

  std::string collective(const Collective& collective) {
    std::string text = concat(to_string(collective.kind), "(", axes(collective.axes));
    if (collective.split_dim >= 0) text += concat(", split_dim=", collective.split_dim);
    if (collective.concat_dim >= 0) text += concat(", concat_dim=", collective.concat_dim);
    if (collective.reduction != Reduction::sum) text += concat(", reduction=", to_string(collective.reduction));
    if (collective.half != Collective::Half::both) text += concat(", half=", to_string(collective.half));
    if (!collective.groups.empty())
      text += concat(", groups=[", join(collective.groups, ", ", bracketed<Shape>), "]");
    if (!collective.sources.empty()) text += ", sources=" + bracketed(collective.sources);
    return text + ")";
  }

  std::string scalar_op(const FusionBody::Op& op) {
    std::string text = concat(op.is_number ? "$" : "", op.is_integer ? "int " : "", to_string(op.code));
    if (op.dtype != DType::absent) text += ":" + dtype_name(op.dtype);
    std::vector<int> inputs(op.inputs.begin(), op.inputs.end());
    std::erase(inputs, -1);
    if (!inputs.empty()) text += concat("(", join(inputs, ","), ")");
    if (op.code == ScalarOp::scalar) text += concat("=", op.scalar);
    if (op.code == ScalarOp::constant) text += "=" + real(op.value);
    if (!op.rows.empty()) text += concat("[", join(op.rows, ",", bracketed<Shape>), "]");
    if (op.width == Width{}) return text;
    return concat(text, " x ", tiling(op.width.tiling.empty() ? Tiling{{op.width.size, {}}} : op.width.tiling));
  }

  std::string body(const FusionBody& body) {
    const std::string rows = tiling(body.rows);
    return concat("rows ", rows, "; ",
                  join(body.ops, "; ", [&](const FusionBody::Op& op) { return scalar_op(op); }));
  }

  template <typename Type>
  std::string attribute(const Node& node, const Type& value) {
    if constexpr (std::is_same_v<Type, std::monostate>) {
      return "None";
    } else if constexpr (std::is_same_v<Type, bool>) {
      return value ? "True" : "False";
    } else if constexpr (std::is_same_v<Type, int64_t>) {
      return concat(value);
    } else if constexpr (std::is_same_v<Type, double>) {
      return real(value);
    } else if constexpr (std::is_same_v<Type, std::complex<double>>) {
      return concat("complex(", real(value.real()), ", ", real(value.imag()), ")");
    } else if constexpr (std::is_same_v<Type, std::string>) {
      return in_quotes(value);
    } else if constexpr (std::is_same_v<Type, Shape>) {
      return bracketed(value);
    } else if constexpr (std::is_same_v<Type, std::vector<double>>) {
      return concat("floats[", join(value, ", ", real), "]");
    } else if constexpr (std::is_same_v<Type, DType>) {
      return dtype_name(value);
    } else if constexpr (std::is_same_v<Type, Operand>) {
      return value.index < 0 ? "undefined" : reference(node.operands[value.index]);
    } else if constexpr (std::is_same_v<Type, Operands>) {
      return concat("(", join(value, ", ", [&](Operand each) { return attribute(node, each); }), ")");
    } else if constexpr (std::is_same_v<Type, Lifted>) {
      return concat("$", node.first_scalar + value.index,
                    value.dtype == DType::absent ? "" : ":" + dtype_name(value.dtype));
    } else if constexpr (std::is_same_v<Type, Fresh>) {
      return "new";
    } else if constexpr (std::is_same_v<Type, LocalSizes>) {
      return concat("local(", bracketed(value.sizes), ", ", sharding(value.sharding), ")");
    } else if constexpr (std::is_same_v<Type, Collective>) {
      return collective(value);
    } else {
      return concat("{", join(*value, " & ", [&](const FusionBody& each) { return body(each); }), "}");
    }
  }

  static std::string flags(const Node& node, int place) {
    std::string text;
    if (node.call->pointwise) text += " pointwise";
    if (node.call->in_bounds) text += " in_bounds";
    if (node.may_fail) text += " may_fail";
    if (node.gathered) text += " gathered";
    if (node.updates_parameter) text += " updates_parameter";
    if (node.scope.phase != Phase::forward) text += concat(" ", to_string(node.scope.phase));
    if (node.scope.per_process) text += " per_process";
    if (node.scope.microbatch != 0) text += concat(" microbatch=", node.scope.microbatch);
    if (node.tile != 0) text += concat(" tile=", node.tile);
    if (node.scope.module != ModuleName::unknown) text += " module=" + in_quotes(to_string(node.scope.module));
    if (node.origin != place) text += concat(" origin=", node.origin);
    if (node.location != Location::unknown) text += " line=" + in_quotes(to_string(node.location));
    return text;
  }

  const Graph& graph_;
  // In the order in which the text first names them.
  std::vector<const DeviceOrder*> orders_;
};

}  // namespace

std::string to_string(const Graph& graph, const Node& node) { return Printer(graph).statement(node); }

std::string to_string(const Graph& graph) { return Printer(graph).whole_graph(); }

}  // namespace plait
