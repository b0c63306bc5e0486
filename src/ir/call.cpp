#include "ir/call.h"

#include <algorithm>

namespace plait {

const Argument* Call::find(std::string_view name) const {
  const auto found = std::ranges::find(arguments, name, &Argument::name);
  return found == arguments.end() ? nullptr : &*found;
}

void Call::set(const std::string& name, Attribute value) {
  const auto found = std::ranges::find(arguments, name, &Argument::name);
  if (found == arguments.end()) {
    arguments.push_back({name, std::move(value)});
  } else {
    found->value = std::move(value);
  }
}

bool Call::writes(int operand) const {
  return std::ranges::any_of(arguments, [&](const Argument& argument) {
    if (argument.written_result < 0) return false;
    if (const auto* one = std::get_if<Operand>(&argument.value)) return one->index == operand;
    const auto* list = std::get_if<Operands>(&argument.value);
    return list != nullptr && std::ranges::find(*list, operand, &Operand::index) != list->end();
  });
}

std::string_view op_family(std::string_view op) {
  if (op.starts_with("aten::")) op.remove_prefix(6);
  op = op.substr(0, op.find('.'));
  if (op.ends_with('_') && !op.ends_with("__")) op.remove_suffix(1);
  return op;
}

}  // namespace plait
