#include "ir/fusion_body.h"

#include <algorithm>
#include <bit>

namespace plait {

size_t FusionBody::operand_count() const { return std::ranges::count(ops, ScalarOp::load, &Op::code); }
size_t FusionBody::result_count() const { return std::ranges::count_if(ops, is_result, &Op::code); }

bool FusionBody::by_rows() const {
  const Width& stored = std::ranges::find_if(ops, is_result, &Op::code)->width;
  return std::ranges::any_of(ops, [&](const Op& op) {
    return reduces_row(op.code) || moves_columns(op.code) || op.code == ScalarOp::column_sum ||
           (is_result(op.code) && op.width != stored);
  });
}

Key FusionBody::structure() const {
  Key key;
  const bool widths_matter = by_rows();
  for (const Op& op : ops) {
    key.insert(key.end(), {static_cast<int64_t>(op.code), op.inputs[0], op.inputs[1], op.inputs[2],
                           (op.is_integer ? 1 : 0) + (op.is_number ? 2 : 0), static_cast<int64_t>(op.dtype),
                           std::bit_cast<int64_t>(op.value), widths_matter ? op.width.size : 0});
  }
  return key;
}

const char* to_string(ScalarOp op) {
  static constexpr std::array names{
      "copy",      "round",   "to_real",    "to_integer", "neg",      "abs",    "sqrt",     "rsqrt", "exp",
      "expm1",     "log",     "sin",        "cos",        "tanh",     "erf",    "sigmoid",  "add",   "sub",
      "mul",       "div",     "max",        "min",        "eq",       "ne",     "lt",       "le",    "fma",
      "select",    "row_sum", "row_max",    "pick",       "slice",    "join",   "paste",    "load",  "index",
      "bernoulli", "store",   "column_sum", "total",      "constant", "scalar", "threshold"};
  static_assert(names.size() == static_cast<size_t>(ScalarOp::threshold) + 1);
  return names.at(static_cast<size_t>(op));
}

}  // namespace plait
