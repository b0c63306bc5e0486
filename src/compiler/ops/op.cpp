#include "compiler/ops/op.h"

namespace plait {

Site Slot::operator[](int64_t dim) const {
  if (dim < 0) dim += rank();
  if (index < 0 || dim < 0 || dim >= rank()) return {};
  return {index, dim, type.shape[dim]};
}

Shape broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) std::swap(a, b);
  const size_t lead = a.size() - b.size();
  for (size_t d = 0; d < b.size(); ++d) {
    if (a[lead + d] == 1) a[lead + d] = b[d];
  }
  return a;
}

Slot Op::slot(int index) const {
  const auto operand_count = static_cast<int>(node_.operands.size());
  if (index < 0 || index >= operand_count + std::ssize(node_.results)) return {};
  const TensorType& type =
      graph_.type(index < operand_count ? node_.operands[index] : node_.results[index - operand_count]);
  return type.dtype == DType::absent ? Slot{} : Slot{index, type};
}

Slot Op::tensor(std::string_view name) const {
  const auto* operand = std::get_if<Operand>(&attribute(name));
  return operand != nullptr ? slot(operand->index) : Slot{};
}

std::vector<Slot> Op::tensors(std::string_view name) const {
  std::vector<Slot> slots;
  if (const auto* list = std::get_if<Operands>(&attribute(name))) {
    for (const Operand operand : *list) slots.push_back(slot(operand.index));
  }
  return slots;
}

Slot Op::result(int index) const { return slot(static_cast<int>(node_.operands.size()) + index); }

std::vector<Slot> Op::operands() const {
  std::vector<Slot> slots;
  for (int i = 0; i < std::ssize(node_.operands); ++i) slots.push_back(slot(i));
  return slots;
}

std::vector<Slot> Op::results() const {
  std::vector<Slot> slots;
  for (int i = 0; i < std::ssize(node_.results); ++i) {
    if (Slot present = result(i)) slots.push_back(std::move(present));
  }
  return slots;
}

std::vector<Slot> Op::operands_and_results() const {
  std::vector<Slot> slots = operands();
  for (Slot& present : results()) slots.push_back(std::move(present));
  return slots;
}

const Value& Op::value(const Slot& tensor) const {
  const auto operand_count = static_cast<int>(node_.operands.size());
  return graph_.values[tensor.index < operand_count ? node_.operands[tensor.index]
                                                    : node_.results[tensor.index - operand_count]];
}

// Device 0 has the first tile of every dimension, and none is larger.
Shape Op::shard(const Slot& tensor) const { return local_shape(value(tensor).sharding, tensor.type.shape, 0); }

const Attribute& Op::attribute(std::string_view name) const {
  static const Attribute none;
  const Argument* argument = node_.call->find(name);
  return argument != nullptr ? argument->value : none;
}

bool Op::flag(std::string_view name) const {
  const auto* value = std::get_if<bool>(&attribute(name));
  return value != nullptr && *value;
}

int64_t Op::integer(std::string_view name, int64_t otherwise) const {
  if (const auto* local = std::get_if<LocalSizes>(&attribute(name))) return local->sizes[0];
  const auto* value = std::get_if<int64_t>(&attribute(name));
  return value != nullptr ? *value : otherwise;
}

double Op::number(std::string_view name, double otherwise) const {
  const Attribute& value = attribute(name);
  if (const auto* real = std::get_if<double>(&value)) return *real;
  if (const auto* whole = std::get_if<int64_t>(&value)) return static_cast<double>(*whole);
  if (const auto* truth = std::get_if<bool>(&value)) return *truth ? 1 : 0;
  return otherwise;
}

Shape Op::integers(std::string_view name) const {
  const Attribute& value = attribute(name);
  if (const auto* one = std::get_if<int64_t>(&value)) return {*one};
  const auto* list = std::get_if<Shape>(&value);
  return list != nullptr ? *list : Shape{};
}

Shape Op::dims(std::string_view name, int64_t rank) const {
  Shape values = integers(name);
  for (int64_t& dim : values) dim += dim < 0 ? rank : 0;
  return values;
}

}  // namespace plait
