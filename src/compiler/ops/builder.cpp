#include "compiler/ops/builder.h"

#include <algorithm>

#include "base/message.h"
#include "ir/ops.h"

namespace plait {
TensorType Expr::type() const { return builder_->graph().type(id_); }

Expr Expr::to(DType dtype) const {
  return dtype == type().dtype ? *this : builder_->emit(ops::unary(ops::kConvert), {id_}, {shape(), dtype});
}

Expr Expr::reshape(const Shape& to) const {
  return to == shape() ? *this : builder_->emit(ops::unary(ops::kReshape), {id_}, {to, type().dtype});
}

Expr Expr::map(const std::string& op) const {
  return builder_->call("aten::" + op, {{"self", *this}}, {type()}, true)[0];
}

Expr Expr::zip(const std::string& op, const Expr& other, DType dtype) const {
  const TensorType result{broadcast(shape(), other.shape()), dtype == DType::absent ? type().dtype : dtype};
  return builder_->call("aten::" + op, {{"self", *this}, {"other", other}}, {result}, true)[0];
}

Expr Expr::zip(const std::string& op, const Attribute& scalar, const std::string& name) const {
  return builder_->call("aten::" + op, {{"self", *this}, {name, scalar}}, {type()}, true)[0];
}

Expr Expr::reduce(const std::string& op, const Shape& dims) const {
  if (dims.empty()) return *this;  // to ATen, no dimensions would mean all
  TensorType result = type();
  for (const int64_t d : dims) result.shape[d] = 1;
  return builder_->call("aten::" + op, {{"self", *this}, {"dim", dims}, {"keepdim", true}}, {result})[0];
}

Expr Expr::mean(const Shape& dims) const {
  return sum(dims) / static_cast<double>(product(permuted(shape(), dims)));
}

std::pair<Expr, Expr> Expr::moments(const Shape& dims) const {
  TensorType result{shape(), DType::float64};
  for (const int64_t d : dims) result.shape[d] = 1;
  const auto moment = [&](const Expr& centre) {
    return builder_->call(ops::kMoment, {{"self", *this}, {"dim", dims}, {"centre", centre}}, {result})[0];
  };
  const Expr average = moment({}) / static_cast<double>(product(permuted(shape(), dims)));
  return {average, moment(average)};
}

Expr Builder::operand(std::string_view name) {
  const Slot slot = Op(graph_, replaced_).tensor(name);
  return slot ? Expr(*this, replaced_.operands[slot.index]) : Expr();
}

Expr Builder::wide(std::string_view name) {
  const Expr narrow = operand(name);
  return narrow ? narrow.to(accumulation_type(narrow.type().dtype)) : narrow;
}

void Builder::append(Call call, std::vector<ValueId> operands, std::vector<ValueId> results) {
  graph_.nodes.push_back(
      node_for(replaced_, std::make_shared<Call>(std::move(call)), std::move(operands), std::move(results)));
  graph_.nodes.back().first_scalar = replaced_.first_scalar;
}

Expr Builder::emit(Call call, std::vector<ValueId> operands, const TensorType& type) {
  const ValueId result = graph_.add_value({type});
  append(std::move(call), std::move(operands), {result});
  return {*this, result};
}

std::vector<Expr> Builder::call(const std::string& op, const Arguments& arguments,
                                const std::vector<TensorType>& types, bool pointwise) {
  Call made{op, {}, pointwise};
  std::vector<ValueId> operands;
  for (const auto& [name, argument] : arguments) {
    if (const auto* attribute = std::get_if<Attribute>(&argument)) {
      made.set(name, *attribute);
    } else if (const Expr& tensor = std::get<Expr>(argument)) {
      made.set(name, Operand{static_cast<int>(operands.size())});
      operands.push_back(tensor.id());
    } else {
      made.set(name, {});
    }
  }
  std::vector<ValueId> ids;
  std::vector<Expr> results;
  for (const TensorType& type : types) results.emplace_back(*this, ids.emplace_back(graph_.add_value({type})));
  append(std::move(made), std::move(operands), std::move(ids));
  return results;
}

std::vector<Expr> Builder::call_again(const std::string& op, Arguments changes,
                                      const std::vector<TensorType>& types) {
  for (const Argument& argument : replaced_.call->arguments) {
    const bool changed = std::ranges::count(changes, argument.name, &Arguments::value_type::first) > 0;
    if (changed || std::holds_alternative<Fresh>(argument.value)) continue;
    if (std::holds_alternative<Operand>(argument.value)) {
      changes.emplace_back(argument.name, operand(argument.name));
    } else {
      changes.emplace_back(argument.name, argument.value);
    }
  }
  std::vector<Expr> results = call(op, changes, types);
  amend([&](Call& call) { call.in_bounds = replaced_.call->in_bounds; });
  return results;
}

Expr Builder::arange(int64_t length, const Attribute& start, int64_t step) {
  return call(ops::kArange, {{"start", start}, {"step", step}}, {{{length}, DType::int64}})[0];
}

void Builder::amend(const std::function<void(Call&)>& change) {
  auto call = std::make_shared<Call>(*graph_.nodes.back().call);
  change(*call);
  graph_.nodes.back().call = std::move(call);
}

void Builder::replace(const Op& op, const Decomposition& decomposition) {
  const std::vector<Expr> results = decomposition(op, *this);
  PLAIT_ASSERT(results.size() >= replaced_.results.size(), replaced_.call->op);
  for (size_t r = 0; r < replaced_.results.size(); ++r) {
    const DType dtype = graph_.type(replaced_.results[r]).dtype;
    if (dtype != DType::absent)
      append(ops::unary(ops::kReshape), {results[r].to(dtype).id()}, {replaced_.results[r]});
  }
}

}  // namespace plait
