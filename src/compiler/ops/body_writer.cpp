#include "compiler/ops/body_writer.h"

#include <algorithm>
#include <cmath>

namespace plait {
namespace {

using enum ScalarOp;

bool holds_integers(DType dtype) { return is_integral(dtype) && dtype != DType::boolean; }

// A tensor that the rows cover has one element a row.
Width width_in(const Value& value, const RowMap& rows) {
  return value.type.rank() > std::ssize(rows) ? width_of(value) : Width{};
}

}  // namespace

Element Element::map(ScalarOp op, Element b, Element c) const { return writer->apply(op, *this, b, c); }
Element Element::like(double value) const { return writer->constant(value, writer->op(*this).is_integer); }

Width width_of(const Value& value) {
  return value.type.rank() == 0 ? Width{} : Width{value.type.shape.back(), value.sharding.dims.back()};
}

Element BodyWriter::append(FusionBody::Op op) {
  const bool is_repeatable = op.code != ScalarOp::load && !is_result(op.code);
  const auto known = is_repeatable ? std::ranges::find(ops_, op) : ops_.end();
  const Element element{this, static_cast<int>(known - ops_.begin())};
  if (known == ops_.end()) ops_.push_back(std::move(op));
  return element;
}

Element BodyWriter::constant(double value, bool is_integer) {
  // -0 is written as such, since it would otherwise be taken for a 0 that is there already.
  if (value == 0 && std::signbit(value)) return -constant(0, is_integer);
  return append({.code = ScalarOp::constant, .is_integer = is_integer, .is_number = true, .value = value});
}

Element BodyWriter::number(std::string_view name, double otherwise, bool is_integer, DType checked) {
  const Op call(program_, *current.node);
  const auto* lifted = std::get_if<Lifted>(&call.attribute(name));
  if (lifted == nullptr) return constant(call.number(name, otherwise), is_integer);
  return append({.code = scalar,
                 .is_integer = is_integer,
                 .is_number = true,
                 .dtype = checked,
                 .scalar = current.node->first_scalar + lifted->index});
}

Element BodyWriter::integer(std::string_view name) { return number(name, 0, true); }

Element BodyWriter::filler(std::string_view name, DType dtype) {
  if (Op(program_, *current.node).tensor(name)) return argument(name);
  return number(name, 0, holds_integers(dtype), dtype);
}

Element BodyWriter::given(std::string_view name, double otherwise) {
  const Slot tensor = Op(program_, *current.node).tensor(name);
  return tensor ? operand(tensor.index) : number(name, otherwise, current.is_integer);
}

Element BodyWriter::argument(std::string_view name, double otherwise) {
  return as(given(name, otherwise), current.is_integer);
}

Element BodyWriter::as(Element x, bool is_integer) {
  return op(x).is_integer == is_integer ? x : apply(is_integer ? to_integer : to_real, x);
}

Element BodyWriter::convert(Element x, DType dtype) {
  if (dtype == DType::boolean) {
    const bool is_bool = op(x).dtype == dtype && op(x).code != scalar;
    return is_bool || (op(x).code >= eq && op(x).code <= le) || op(x).code == ScalarOp::bernoulli
               ? x
               : apply(ne, x, x.like(0));
  }
  x = as(x, holds_integers(dtype));
  // Later arithmetic on a tensor that is filled with a number is in float32.
  if (op(x).is_number) x = apply(copy, x);
  const bool fits = op(x).dtype == dtype && op(x).code != scalar;
  if (fits || dtype == DType::float32 || dtype == DType::int64) return x;
  return append({round, {x.index, -1, -1}, op(x).width, op(x).is_integer, false, dtype});
}

Element BodyWriter::apply(ScalarOp code, Element a, Element b, Element c) {
  Width width;
  for (const Element& input : {a, b, c}) {
    if (input.index >= 0 && op(input).width != Width{}) width = op(input).width;
  }
  return with_width(width, code, a, b, c);
}

Element BodyWriter::with_width(const Width& width, ScalarOp code, Element a, Element b, Element c) {
  FusionBody::Op made{code, {a.index, b.index, c.index}, width, op(code == select ? b : a).is_integer};
  if (code == to_integer || code == threshold) made.is_integer = true;
  if (code == to_real || (code >= eq && code <= le)) made.is_integer = false;
  const bool host_can = code == neg || code == log || (code >= add && code <= div) || code == threshold;
  made.is_number = host_can && !op(a).is_integer && op(a).is_number && (b.index < 0 || op(b).is_number);
  return append(std::move(made));
}

Element BodyWriter::widened(Element x, const Width& width) {
  return op(x).width == width ? x : with_width(width, copy, x);
}

Element BodyWriter::bernoulli(Element seed, Element call, Element probability) {
  const int below = apply(threshold, probability).index;
  return append({.code = ScalarOp::bernoulli,
                 .inputs = {seed.index, call.index, below},
                 .width = current.width,
                 .rows = current.rows});
}

Element BodyWriter::column() { return append({.code = index, .width = current.width, .is_integer = true}); }

Element BodyWriter::load(const Value& value, const RowMap& rows) {
  const DType dtype = value.type.dtype;
  return append({ScalarOp::load, {-1, -1, -1}, width_in(value, rows), holds_integers(dtype), false, dtype, rows});
}

void BodyWriter::store(Element x, const Value& value, const RowMap& rows) {
  const DType dtype = value.type.dtype;
  if (sums_rows(op(x).code)) {
    append({op(x).code, op(x).inputs, op(x).width, false, false, dtype});
    return;
  }
  // The store itself rounds.
  const int source = op(x).code == round && op(x).dtype == dtype ? op(x).inputs[0] : x.index;
  append({ScalarOp::store, {source, -1, -1}, width_in(value, rows), op(x).is_integer, false, dtype, rows});
}

std::vector<FusionBody::Op> BodyWriter::finish(std::vector<bool>& loads) && {
  std::vector<bool> live(ops_.size());
  for (size_t i = ops_.size(); i-- > 0;) {
    live[i] = live[i] || (is_result(ops_[i].code) && ops_[i].dtype != DType::absent);
    for (const int input : ops_[i].inputs) {
      if (live[i] && input >= 0) live[input] = true;
    }
  }
  std::vector<FusionBody::Op> kept;
  std::vector<int> place(ops_.size());
  for (size_t i = 0; i < ops_.size(); ++i) {
    if (ops_[i].code == ScalarOp::load) loads.push_back(live[i]);
    if (!live[i]) continue;
    place[i] = static_cast<int>(kept.size());
    for (int& input : kept.emplace_back(std::move(ops_[i])).inputs) input = input < 0 ? -1 : place[input];
  }
  return kept;
}

}  // namespace plait
