#include "base/message.h"
#include "ir/graph.h"

namespace plait {
namespace {

std::string reference(ValueId id) { return concat("%", id); }

std::string definition(const Graph& graph, ValueId id) {
  const Value& value = graph.values[id];
  std::string text = concat(reference(id), ": ", to_string(value.type));
  if (value.per_device) return text + " per-device";
  if (!value.sharding.axes().empty()) return concat(text, " ", to_string(value.sharding));
  if (value.constraint) return concat(text, " placed ", to_string(value.constraint->sharding));
  return text;
}

struct AttributePrinter {
  const Node& node;

  std::string operator()(std::monostate /*unused*/) const { return "None"; }
  std::string operator()(bool flag) const { return flag ? "True" : "False"; }
  std::string operator()(const Shape& list) const { return bracketed(list); }
  std::string operator()(const std::vector<double>& list) const { return bracketed(list); }
  std::string operator()(DType dtype) const { return to_string(dtype); }
  std::string operator()(Operand one) const { return one.index < 0 ? "None" : reference(node.operands[one.index]); }
  std::string operator()(const Operands& list) const { return concat("[", join(list, ", ", *this), "]"); }
  std::string operator()(Lifted scalar) const { return concat("$", node.first_scalar + scalar.index); }
  std::string operator()(Fresh /*unused*/) const { return "new"; }
  std::string operator()(const LocalSizes& local) const { return concat("local", bracketed(local.sizes)); }
  std::string operator()(const std::shared_ptr<const Formula>& formula) const { return to_string(*formula); }
  std::string operator()(const auto& number_or_text) const { return concat(number_or_text); }
};

}  // namespace

std::string to_string(const Graph& graph, const Node& node) {
  const std::string results = join(node.results, ", ", [&](ValueId id) { return definition(graph, id); });
  const std::string arguments = join(node.call->arguments, ", ", [&](const Argument& argument) {
    const std::string text = std::visit(AttributePrinter{node}, argument.value);
    return std::holds_alternative<Operand>(argument.value) ? text : concat(argument.name, "=", text);
  });
  return concat(results, results.empty() ? "" : " = ", node.call->op, "(", arguments, ")");
}

std::string to_string(const Graph& graph) {
  std::ostringstream out;
  for (const ValueId input : graph.inputs) out << definition(graph, input) << " = input\n";
  for (const Node& node : graph.nodes) {
    out << to_string(graph, node);
    if (node.location != Location::unknown) out << "  # " << to_string(node.location);
    out << "\n";
  }
  out << "return " << join(graph.outputs, ", ", reference) << "\n";
  return out.str();
}

}  // namespace plait
