#include "compiler/lower/formulas.h"

#include <algorithm>
#include <numbers>
#include <unordered_map>

#include "ir/ops.h"

namespace plait {
namespace {

using enum Primitive;
using Writer = FormulaWriter;

struct Entry {
  std::function<int(Writer&, const Op&)> write;
  // Gives nothing for a use that `write` does not cover.
  std::function<std::optional<FusionRole>(const Op&)> role = [](const Op&) { return FusionRole::computes; };
};

Width width_of(const Value& value) { return {value.type.shape.back(), value.sharding.dims.back()}; }

std::optional<FusionRole> computes_if(bool condition) {
  return condition ? std::optional(FusionRole::computes) : std::nullopt;
}

Entry unary(Primitive op) {
  return {[=](Writer& w, const Op&) { return w.term(op, w.argument("self")); }};
}

Entry binary(Primitive op) {
  return {[=](Writer& w, const Op&) { return w.term(op, w.argument("self"), w.argument("other")); },
          [](const Op& o) { return computes_if(!o.has("rounding_mode")); }};
}

Entry filled(const char* name, double otherwise) {
  return {[=](Writer& w, const Op&) { return w.term(copy, w.argument(name, otherwise)); }};
}

int difference(Writer& w, const char* from, const char* scaled) {
  return w.term(sub, w.argument(from), w.term(mul, w.argument(scaled), w.argument("alpha", 1)));
}

int power(Writer& w, const Op& o) {
  const int x = w.argument("self");
  const double exponent = o.number("exponent");
  if (exponent == 1) return w.term(copy, x);
  if (exponent == 0.5 || exponent == -0.5) return w.term(exponent > 0 ? sqrt : rsqrt, x);
  return exponent == 2 ? w.term(mul, x, x) : w.term(mul, w.term(mul, x, x), x);
}

int one_minus(Writer& w, int x) { return w.term(sub, w.constant(1), x); }

// gelu(x) is x times this, and its derivative is this plus x times the density.
struct Gelu {
  int x;
  int cumulative;
  int density = -1;

  Gelu(Writer& w, const Op& o, bool with_density) : x(w.argument("self")) {
    const int half = w.constant(0.5);
    if (std::get<std::string>(o.attribute("approximate")) == "none") {
      cumulative = w.term(fma, w.term(erf, w.term(mul, x, w.constant(std::numbers::sqrt2 / 2))), half, half);
      if (!with_density) return;
      const int bell = w.term(exp, w.term(mul, w.term(mul, x, x), w.constant(-0.5)));
      density = w.term(mul, bell, w.constant(std::numbers::inv_sqrtpi / std::numbers::sqrt2));
      return;
    }
    const double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const int square = w.term(mul, x, x);
    const int t =
        w.term(tanh, w.term(mul, x, w.term(fma, square, w.constant(scale * 0.044715), w.constant(scale))));
    cumulative = w.term(fma, t, half, half);
    if (!with_density) return;
    const int slope = w.term(fma, square, w.constant(scale * 0.044715 * 1.5), w.constant(scale / 2));
    density = w.term(mul, one_minus(w, w.term(mul, t, t)), slope);
  }
};

// The dimensions that a sum, a mean or a max reduces.
enum class Extent : uint8_t { rows, columns, all, other };

Extent extent_of(const Op& o) {
  const int64_t rank = o.slot(0).rank();
  Shape dims = o.dims("dim", rank);
  std::ranges::sort(dims);
  if (dims == Shape{rank - 1} && o.result().rank() == rank) return Extent::rows;
  if (dims.empty() || dims == iota(rank)) return Extent::all;
  return dims == iota(rank - 1) ? Extent::columns : Extent::other;
}

int sum(Writer& w, const Op& o) {
  if (extent_of(o) == Extent::rows) return w.term_of_width({}, row_sum, w.operand(0));
  return w.term(extent_of(o) == Extent::all ? total : column_sum, w.operand(0));
}

std::optional<FusionRole> role_of_sum(const Op& o) {
  if (extent_of(o) == Extent::other) return std::nullopt;
  return extent_of(o) == Extent::rows ? FusionRole::computes : FusionRole::ends;
}

std::optional<FusionRole> of_rows(const Op& o) { return computes_if(extent_of(o) == Extent::rows); }

// A plain range of the last dimension.
bool cuts_rows(const Op& o, const Slot& whole, const Slot& part) {
  const Shape& a = whole.type.shape;
  const Shape& b = part.type.shape;
  return a.back() != b.back() && std::equal(a.begin(), a.end() - 1, b.begin()) && o.integers("steps").back() == 1;
}

int joined_rows(Writer& w, const Op& o) {
  int row = w.operand(0);
  int64_t size = o.slot(0)[-1].size;
  for (int i = 1; i < std::ssize(o.node().operands); ++i) {
    row = w.term_of_width({size += o.slot(i)[-1].size}, Primitive::join, row, w.operand(i));
  }
  return row;
}

const std::unordered_map<std::string_view, Entry>& table() {
  static const std::unordered_map<std::string_view, Entry> entries{
      {"neg", unary(neg)},
      {"abs", unary(abs)},
      {"sqrt", unary(sqrt)},
      {"rsqrt", unary(rsqrt)},
      {"exp", unary(exp)},
      {"log", unary(log)},
      {"tanh", unary(tanh)},
      {"erf", unary(erf)},
      {"sigmoid", unary(sigmoid)},
      {"mul", binary(mul)},
      {"div", binary(div)},
      {"maximum", binary(max)},
      {"minimum", binary(min)},
      {ops::kFull, filled("value", 0)},
      {"zeros_like", filled("", 0)},
      {"ones_like", filled("", 1)},
      {"add", {[](Writer& w, const Op&) {
         return w.term(fma, w.argument("other"), w.argument("alpha", 1), w.argument("self"));
       }}},
      {"sub", {[](Writer& w, const Op&) { return difference(w, "self", "other"); }}},
      {"rsub", {[](Writer& w, const Op&) { return difference(w, "other", "self"); }}},
      {"reciprocal", {[](Writer& w, const Op&) { return w.term(div, w.constant(1), w.argument("self")); }}},
      {"pow",
       {power,
        [](const Op& o) {
          return computes_if(std::ranges::count(std::array{1.0, 2.0, 3.0, 0.5, -0.5}, o.number("exponent")) > 0);
        }}},
      {"lerp", {[](Writer& w, const Op&) {
         const int start = w.argument("self");
         return w.term(fma, w.term(sub, w.argument("end"), start), w.argument("weight"), start);
       }}},
      {"addcmul", {[](Writer& w, const Op&) {
         const int scaled = w.term(mul, w.argument("tensor1"), w.argument("value", 1));
         return w.term(fma, scaled, w.argument("tensor2"), w.argument("self"));
       }}},
      {"addcdiv", {[](Writer& w, const Op&) {
         const int scaled = w.term(mul, w.argument("tensor1"), w.argument("value", 1));
         return w.term(add, w.term(div, scaled, w.argument("tensor2")), w.argument("self"));
       }}},
      {"relu", {[](Writer& w, const Op&) { return w.term(max, w.argument("self"), w.constant(0)); }}},
      {"threshold_backward", {[](Writer& w, const Op&) {
         return w.term(zero_unless_above, w.argument("self"), w.argument("threshold"), w.argument("grad_output"));
       }}},
      {"sigmoid_backward", {[](Writer& w, const Op&) {
         const int y = w.argument("output");
         return w.term(mul, w.term(mul, w.argument("grad_output"), one_minus(w, y)), y);
       }}},
      {"tanh_backward", {[](Writer& w, const Op&) {
         const int y = w.argument("output");
         return w.term(mul, w.argument("grad_output"), one_minus(w, w.term(mul, y, y)));
       }}},
      {"silu",
       {[](Writer& w, const Op&) { return w.term(mul, w.argument("self"), w.term(sigmoid, w.argument("self"))); }}},
      {"silu_backward", {[](Writer& w, const Op&) {
         const int x = w.argument("self");
         const int s = w.term(sigmoid, x);
         return w.term(mul, w.term(mul, w.argument("grad_output"), s),
                       w.term(fma, x, one_minus(w, s), w.constant(1)));
       }}},
      {"gelu", {[](Writer& w, const Op& o) {
         const Gelu g(w, o, false);
         return w.term(mul, g.x, g.cumulative);
       }}},
      {"gelu_backward", {[](Writer& w, const Op& o) {
         const Gelu g(w, o, true);
         return w.term(mul, w.argument("grad_output"), w.term(fma, g.x, g.density, g.cumulative));
       }}},
      {"sum", {sum, role_of_sum}},
      {"amax", {[](Writer& w, const Op&) { return w.term_of_width({}, row_max, w.operand(0)); }, of_rows}},
      {"mean",
       {[](Writer& w, const Op& o) {
          return w.term_of_width({}, div, sum(w, o), w.constant(static_cast<double>(o.slot(0)[-1].size)));
        },
        of_rows}},
      {ops::kExpand, {unary(copy).write, [](const Op&) { return FusionRole::views; }}},
      {ops::kSlice,
       {[](Writer& w, const Op&) { return w.term(slice, w.operand(0), w.argument("start0")); },
        [](const Op& o) {
          return cuts_rows(o, o.slot(0), o.result()) ? std::optional(FusionRole::views) : std::nullopt;
        }}},
      {ops::kUpdateSlice,
       {[](Writer& w, const Op&) { return w.term(paste, w.operand(0), w.operand(1), w.argument("start0")); },
        [](const Op& o) { return computes_if(cuts_rows(o, o.slot(0), o.slot(1))); }}},
      {"cat",
       {joined_rows,
        [](const Op& o) {
          const int64_t rank = o.result().rank();
          return computes_if(o.dims("dim", rank) == Shape{rank - 1} && o.node().operands.size() > 1);
        }}},
  };
  return entries;
}

bool has_an_empty_tile(const Tiling& tiling) {
  return std::ranges::any_of(tiling, [](const SubDim& sub_dim) {
    const int64_t tiles = tile_count(sub_dim.axes);
    return tile_range(sub_dim.size, tiles, tiles - 1).size() == 0;
  });
}

bool is_reduction(const Op& op) { return op.family() == "sum" || op.family() == "mean" || op.family() == "amax"; }
bool is_about_rows(Primitive op) { return op >= row_sum && op <= paste && op != total; }

}  // namespace

std::optional<Fusible> fusible(const Graph& program, const Node& node) {
  const Op op(program, node);
  const auto entry = table().find(op.family());
  if (entry == table().end() || node.results.size() != 1 || node.may_fail) return std::nullopt;
  const ValueId domain = is_reduction(op) ? node.operands[0] : node.results[0];
  if (program.type(domain).rank() == 0) return std::nullopt;
  const auto suits = [&](ValueId id) {
    const Value& value = program.values[id];
    // A device with no columns of one term may still have to compute another.
    return value.type.dtype == DType::float32 && value.type.bytes() > 0 &&
           (value.type.rank() == 0 || !has_an_empty_tile(value.sharding.dims.back()));
  };
  if (!suits(node.results[0]) || !std::ranges::all_of(node.operands, suits)) return std::nullopt;
  const std::optional<FusionRole> role = entry->second.role(op);
  if (!role) return std::nullopt;
  const bool needs_rows =
      is_reduction(op) ? extent_of(op) != Extent::all : !node.call->pointwise && !node.is(ops::kFull);
  if (needs_rows && program.type(domain).shape.back() > kMaxRowWidth) return std::nullopt;
  return Fusible{*role, domain};
}

FormulaWriter::FormulaWriter(const Graph& program, ValueId domain) : program_(program) {
  const Value& value = program.values[domain];
  formula_.leading.assign(value.type.shape.begin(), value.type.shape.end() - 1);
  formula_.leading_sharding.dims.assign(value.sharding.dims.begin(), value.sharding.dims.end() - 1);
}

void FormulaWriter::add(const Node& node) {
  const Op op(program_, node);
  node_ = &node;
  width_ = width_of(program_.values[is_reduction(op) ? node.operands[0] : node.results[0]]);
  terms_[node.results[0]] = table().at(op.family()).write(*this, op);
}

int FormulaWriter::append(Term term) {
  formula_.terms.push_back(term);
  return static_cast<int>(formula_.terms.size()) - 1;
}

int FormulaWriter::width_index(const Width& width) {
  std::vector<Width>& widths = formula_.widths;
  if (std::ranges::count(widths, width) == 0) widths.push_back(width);
  return static_cast<int>(std::ranges::find(widths, width) - widths.begin());
}

int FormulaWriter::term_of_width(const Width& width, Primitive op, int a, int b, int c) {
  const int index = width_index(width);
  const auto is_wider_or_narrower = [&](const Term& other) { return other.op < load && other.width != index; };
  formula_.by_rows |= is_about_rows(op) || std::ranges::any_of(formula_.terms, is_wider_or_narrower);
  return append({op, {a, b, c}, index});
}

int FormulaWriter::term(Primitive op, int a, int b, int c) { return term_of_width(width_, op, a, b, c); }

int FormulaWriter::constant(double value) {
  return append({.op = Primitive::constant, .width = width_index({}), .value = value});
}

int FormulaWriter::operand(int index) {
  const ValueId id = node_->operands[index];
  if (const auto known = terms_.find(id); known != terms_.end()) return known->second;
  const Value& value = program_.values[id];
  loaded_.push_back(id);
  return terms_[id] = append({.op = load,
                              .width = width_index(value.type.rank() == 0 ? Width{} : width_of(value)),
                              .index = static_cast<int>(loaded_.size()) - 1});
}

int FormulaWriter::argument(std::string_view name, double otherwise) {
  const Op op(program_, *node_);
  const Attribute& attribute = op.attribute(name);
  if (const auto* tensor = std::get_if<Operand>(&attribute)) return operand(tensor->index);
  const auto* lifted = std::get_if<Lifted>(&attribute);
  if (lifted == nullptr) return constant(op.number(name, otherwise));
  return append({.op = scalar, .width = width_index({}), .index = node_->first_scalar + lifted->index});
}

std::pair<Formula, std::vector<ValueId>> FormulaWriter::finish(const std::vector<ValueId>& results) && {
  for (const ValueId result : results) formula_.results.push_back(terms_.at(result));
  return {std::move(formula_), std::move(loaded_)};
}

}  // namespace plait
