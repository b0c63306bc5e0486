#include "device/record/integer_range.h"

#include <ATen/core/Tensor.h>

#include <cmath>
#include <unordered_map>

#include "ir/ops.h"

namespace plait {
namespace {

using Known = std::optional<IntegerRange>;

// Sums and products of numbers under this cannot overflow.
constexpr int64_t kLarge = int64_t{1} << 31;

Known between(int64_t a, int64_t b) {
  const auto [least, greatest] = std::minmax(a, b);
  return IntegerRange{least, least < greatest ? least + 1 : least, greatest};
}

Known either(const Known& a, const Known& b) {
  if (!a || !b) return std::nullopt;
  IntegerRange both{std::min(a->least, b->least), std::max(a->greatest, b->greatest),
                    std::max(a->greatest, b->greatest)};
  for (const int64_t other : {a->least, a->next, b->least, b->next}) {
    if (other > both.least) both.next = std::min(both.next, other);
  }
  return both;
}

struct Arguments {
  const Call& call;
  int result;
  const TensorType& type;
  c10::ArrayRef<RangedOperand> operands;
  c10::ArrayRef<c10::IValue> scalars;

  // Of a tensor or an integer.
  Known operator[](std::string_view name) const {
    const Argument* argument = call.find(name);
    if (argument == nullptr) return std::nullopt;
    if (const auto* tensor = std::get_if<Operand>(&argument->value))
      return tensor->index < 0 ? std::nullopt : operands[tensor->index].range;
    const auto* lifted = std::get_if<Lifted>(&argument->value);
    if (lifted == nullptr) return std::nullopt;
    const c10::IValue& given = scalars[lifted->index];
    const c10::Scalar number = given.isTensor() ? given.toTensor().item() : given.toScalar();
    // `pad` gives its value as a real.
    const bool is_whole =
        number.type() == at::kLong || (number.isFloatingPoint() && std::abs(number.toDouble()) < kLarge &&
                                       std::trunc(number.toDouble()) == number.toDouble());
    return is_whole ? between(number.toLong(), number.toLong()) : std::nullopt;
  }

  Known small(std::string_view name) const {
    const Known range = (*this)[name];
    return range && range->least > -kLarge && range->greatest < kLarge ? range : std::nullopt;
  }
};

Known same_elements(const Arguments& a) { return a.operands[0].range; }
Known some_elements(const Arguments& a) { return either(a.operands[0].range, a.operands[0].range); }

Known joined(const Arguments& a) {
  Known all = some_elements(a);
  for (const RangedOperand& operand : a.operands) all = either(all, operand.range);
  return all;
}

Known counted(const Arguments& a) {
  const Known start = a.small("start");
  const Known step = a.small("step");
  const int64_t length = a.type.shape[0];
  return start && step && length < kLarge ? between(start->least, start->least + (length - 1) * step->least)
                                          : std::nullopt;
}

Known sum(const Arguments& a) {
  const Known x = a.small("self");
  const Known y = a.small("other");
  const Known alpha = a.small("alpha");
  if (!x || !y || !alpha) return std::nullopt;
  const int64_t factor = op_family(a.call.op) == "add" ? alpha->least : -alpha->least;
  const auto [low, high] = std::minmax({y->least * factor, y->greatest * factor});
  return between(x->least + low, x->greatest + high);
}

Known quotient(const Arguments& a) {
  const Known x = a["self"];
  const Known y = a["other"];
  return x && y && x->least >= 0 && y->least > 0 ? between(0, x->greatest / y->least) : std::nullopt;
}

// The values, and their places along a dimension.
Known sorted(const Arguments& a) {
  if (a.result == 0) return some_elements(a);
  const Shape& shape = a.operands[0].type->shape;
  const int64_t dim = std::get<int64_t>(a.call.find("dim")->value);
  return between(0, shape.empty() ? 0 : shape[dim < 0 ? dim + std::ssize(shape) : dim] - 1);
}

Known place_of_extreme(const Arguments& a) {
  return between(0, product(a.operands[0].type->shape) / product(a.type.shape) - 1);
}

Known overwritten(const Arguments& a) {
  const Argument* accumulates = a.call.find("accumulate");
  if (a.call.find("reduce") != nullptr || (accumulates != nullptr && std::get<bool>(accumulates->value)))
    return std::nullopt;
  for (const char* name : {"update", "value", "values", "src", "other"}) {
    if (a.call.find(name) != nullptr) return either(a["self"], a[name]);
  }
  return std::nullopt;
}

}  // namespace

IntegerRange IntegerRange::of(std::span<const int64_t> elements) {
  const auto [least, greatest] = std::ranges::minmax(elements);
  int64_t next = greatest;
  for (const int64_t element : elements) next = element > least ? std::min(next, element) : next;
  return {least, next, greatest, true};
}

std::optional<int64_t> IntegerRange::outside(const IndexBounds& bounds) const {
  for (const int64_t id : {least, next, greatest}) {
    // An ignored id among others says nothing of those beside it.
    const bool is_ignored = id == bounds.ignored && (id == least || next == greatest);
    if (!is_ignored && (id < bounds.least || id > bounds.greatest)) return id;
  }
  return std::nullopt;
}

std::optional<IntegerRange> range_of_result(const Call& call, int result, const TensorType& type,
                                            c10::ArrayRef<RangedOperand> operands,
                                            c10::ArrayRef<c10::IValue> scalars) {
  static const std::unordered_map<std::string_view, Known (*)(const Arguments&)> rules{
      {ops::kReshape, same_elements},
      {ops::kPermute, same_elements},
      {ops::kExpand, same_elements},
      {ops::kConstrain, same_elements},
      {ops::kSlice, some_elements},
      {"index", some_elements},
      {"index_select", some_elements},
      {"gather", some_elements},
      {"cat", joined},
      {ops::kFull, [](const Arguments& a) { return a["value"]; }},
      {"zeros_like", [](const Arguments&) { return between(0, 0); }},
      {ops::kArange, counted},
      {"add", sum},
      {"sub", sum},
      {"floor_divide", quotient},
      {"sort", sorted},
      {"topk", sorted},
      {"argmax", place_of_extreme},
      {"argmin", place_of_extreme},
      {ops::kUpdateSlice, overwritten},
      {"masked_fill", overwritten},
      {"where", overwritten},
      {"scatter", overwritten},
      {"_index_put_impl", overwritten},
  };
  const auto rule = rules.find(op_family(call.op));
  return rule != rules.end() ? rule->second({call, result, type, operands, scalars}) : std::nullopt;
}

}  // namespace plait
