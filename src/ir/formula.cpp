#include "ir/formula.h"

#include "base/message.h"

namespace plait {
namespace {

std::string describe(const Term& term) {
  static constexpr std::array names{
      "copy",    "neg",     "abs",        "sqrt",  "rsqrt", "exp",  "log",  "tanh", "erf",
      "sigmoid", "add",     "sub",        "mul",   "div",   "max",  "min",  "fma",  "zero_unless_above",
      "row_sum", "row_max", "column_sum", "total", "slice", "join", "paste"};
  if (term.op == Primitive::load) return concat("load", term.index);
  if (term.op == Primitive::scalar) return concat("$", term.index);
  if (term.op == Primitive::constant) return concat(term.value);
  std::vector<int> inputs(term.inputs.begin(), term.inputs.end());
  std::erase(inputs, -1);
  return concat(names.at(static_cast<size_t>(term.op)), "(", join(inputs, ","), ")");
}

}  // namespace

std::string to_string(const Formula& formula) {
  return concat(join(formula.terms, " ", describe), " -> ", join(formula.results, ","));
}

}  // namespace plait
