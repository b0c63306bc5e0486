// The fusion bodies of arithmetic, comparisons, selections, casts and factories. Their rule is `pointwise`.
#include <algorithm>

#include "compiler/ops/families.h"
#include "ir/ops.h"

namespace plait::rules {

FusionRule on_reals(const PointwiseBody& body, const Condition& condition) {
  return on_any(body,
                [=](const Op& op) { return is_floating(op.result().type.dtype) && (!condition || condition(op)); });
}

FusionRule on_any(const PointwiseBody& body, const Condition& condition) {
  return {[=](const Op& op) { return !condition || condition(op) ? std::optional(Fusible{}) : std::nullopt; },
          [=](BodyWriter& w, const Op& op) { return std::vector{body(w, op)}; }};
}

// As ATen does, this starts from the nearer end, so that a weight of 1 gives `end` exactly.
Element lerp(Element start, Element end, Element weight) {
  const Element is_small = weight.map(ScalarOp::abs) < weight.like(0.5);
  return is_small.select(weight, weight - weight.like(1)).times_plus(end - start, is_small.select(start, end));
}

namespace {

using enum ScalarOp;
using Writer = BodyWriter;

bool gives_numbers(const Op& op) { return op.result().type.dtype != DType::boolean; }
bool gives_bools(const Op& op) { return !gives_numbers(op); }

PointwiseBody unary(ScalarOp code) {
  return [=](Writer& w, const Op&) { return w.argument("self").map(code); };
}

PointwiseBody binary(ScalarOp code) {
  return [=](Writer& w, const Op&) { return w.argument("self").map(code, w.argument("other")); };
}

Element power(Writer& w, const Op& op) {
  const Element x = w.argument("self");
  const double exponent = op.number("exponent");
  if (exponent == 1) return x;
  if (exponent == 0.5 || exponent == -0.5) return x.map(exponent > 0 ? sqrt : rsqrt);
  return exponent == 2 ? x * x : x * x * x;
}

bool has_simple_exponent(const Op& op) {
  return op.tensor("self") && std::ranges::count(std::array{1.0, 2.0, 3.0, 0.5, -0.5}, op.number("exponent")) > 0;
}

// The dtype that both sides are converted to. Absent where finding it would take all of ATen's rules.
DType compared_in(const Op& op) {
  std::vector<Slot> tensors = op.operands();
  if (tensors.empty() || gives_numbers(op)) return DType::absent;
  const DType dtype = tensors[0].type.dtype;
  if (tensors.size() == 2) return tensors[1].type.dtype == dtype ? dtype : DType::absent;
  const auto* number = std::get_if<Lifted>(&op.attribute("other"));
  if (number == nullptr) return DType::absent;
  if (is_floating(dtype)) return number->dtype == DType::float64 && tensors[0].rank() == 0 ? DType::absent : dtype;
  if (dtype == DType::boolean) return DType::float32;
  return is_integral(number->dtype) && element_bytes(dtype) >= 4 ? dtype : DType::absent;
}

FusionRule comparison(ScalarOp code, bool swapped) {
  return {[](const Op& op) {
            const DType dtype = compared_in(op);
            return dtype != DType::absent ? std::optional(Fusible{.computes_in = dtype}) : std::nullopt;
          },
          [=](Writer& w, const Op& op) {
            const Element a = w.convert(w.argument("self"), compared_in(op));
            const Element b = w.convert(w.argument("other"), compared_in(op));
            return std::vector{swapped ? b.map(code, a) : a.map(code, b)};
          }};
}

Element truth(Writer& w, const char* name) { return w.convert(w.given(name), DType::boolean); }

FusionRule logical(ScalarOp code) {
  return on_any([=](Writer& w, const Op&) { return truth(w, "self").map(code, truth(w, "other")); }, gives_bools);
}

Element clamp(Writer& w, const Op& op) {
  Element x = w.argument("self");
  // Between two zeros, these give their second input, and ATen keeps the sign of `self`.
  if (op.has("min")) x = w.argument("min").map(max, x);
  return op.has("max") ? w.argument("max").map(min, x) : x;
}

// Out of range, ATen's casts from reals to narrow integers do not wrap round.
bool casts_plainly(const Op& op) {
  const DType to = op.result().type.dtype;
  return !is_floating(op.slot(0).type.dtype) || !is_integral(to) || to == DType::boolean || to == DType::int64;
}

FusionRule constant_of(const PointwiseBody& body) {
  return {[](const Op&) { return Fusible{Fusible::Role::constant}; }, on_any(body).write};
}

FusionRule filled_with(const char* name) {
  return constant_of([=](Writer& w, const Op& op) { return w.filler(name, op.result().type.dtype); });
}

// Indices are known for a last dimension of which each device has one range.
FusionRule of_indices(const PointwiseBody& body, const Condition& condition) {
  return {[=](const Op& op) {
            const bool can = condition(op) && width_of(op.value(op.result())).tiling.size() <= 1;
            return can ? std::optional(Fusible{.even_alone = true}) : std::nullopt;
          },
          on_any(body).write};
}

Element bernoulli_of(Writer& w, const Op& /*op*/) {
  w.current.is_integer = false;
  return w.bernoulli(w.integer("seed"), w.integer("call"), w.argument("a"));
}

}  // namespace

void add_arithmetic(OpTable& table) {
  const auto fuse = [&](const OpTable::Names& families, const FusionRule& rule) {
    table.set(families, &OpInfo::fusion, rule);
  };
  for (const ScalarOp code : {sqrt, rsqrt, exp, expm1, log, sin, cos, tanh, erf, sigmoid})
    fuse({to_string(code)}, on_reals(unary(code)));
  for (const ScalarOp code : {neg, abs}) fuse({to_string(code)}, on_any(unary(code), gives_numbers));
  fuse({"mul"}, on_any(binary(mul)));
  fuse({"maximum"}, on_any(binary(max)));
  fuse({"minimum"}, on_any(binary(min)));
  fuse({"div"}, on_reals(binary(div), [](const Op& op) { return !op.has("rounding_mode"); }));
  fuse({"reciprocal"}, on_reals([](Writer& w, const Op&) { return w.constant(1) / w.argument("self"); }));
  fuse({"pow"}, on_reals(power, has_simple_exponent));
  fuse({"clamp", "clamp_min", "clamp_max"},
       on_reals(clamp, [](const Op& op) { return op.has("min") || op.has("max"); }));

  const auto sum = [](const char* first, const char* second, bool subtracts) {
    const auto body = [=](Writer& w, const Op&) {
      const Element alpha = w.argument("alpha", 1);
      return w.argument(second).times_plus(subtracts ? -alpha : alpha, w.argument(first));
    };
    return on_any(body, gives_numbers);
  };
  fuse({"add"}, sum("self", "other", false));
  fuse({"sub"}, sum("self", "other", true));
  fuse({"rsub"}, sum("other", "self", true));
  fuse({"lerp"}, on_reals([](Writer& w, const Op&) {
         const Element start = w.argument("self");
         const Element end = w.argument("end");
         return lerp(start, end, w.argument("weight"));
       }));
  fuse({"addcmul"}, on_reals([](Writer& w, const Op&) {
         return (w.argument("tensor1") * w.argument("value", 1))
             .times_plus(w.argument("tensor2"), w.argument("self"));
       }));
  fuse({"addcdiv"}, on_reals([](Writer& w, const Op&) {
         return w.argument("tensor1") * w.argument("value", 1) / w.argument("tensor2") + w.argument("self");
       }));

  for (const ScalarOp code : {eq, ne, lt, le}) fuse({to_string(code)}, comparison(code, false));
  fuse({"gt"}, comparison(lt, true));
  fuse({"ge"}, comparison(le, true));
  fuse({"logical_and", "bitwise_and"}, logical(mul));
  fuse({"logical_or", "bitwise_or"}, logical(add));
  fuse({"logical_xor", "bitwise_xor"}, logical(ne));
  fuse({"logical_not", "bitwise_not"},
       on_any([](Writer& w, const Op&) { return truth(w, "self").one_minus(); }, gives_bools));
  fuse({"where"}, on_any([](Writer& w, const Op&) {
         return truth(w, "condition").select(w.argument("self"), w.argument("other"));
       }));
  fuse({"masked_fill"}, on_any(
                            [](Writer& w, const Op& op) {
                              return truth(w, "mask").select(w.filler("value", op.result().type.dtype),
                                                             w.argument("self"));
                            },
                            [](const Op& op) { return op.tensor("mask").type.dtype == DType::boolean; }));

  fuse({ops::kConvert}, on_any([](Writer& w, const Op&) { return w.operand(0); }, casts_plainly));
  fuse({ops::kFull}, filled_with("value"));
  fuse({"full_like"}, filled_with("fill_value"));
  fuse({"zeros_like"}, constant_of([](Writer& w, const Op&) { return w.constant(0); }));
  fuse({"ones_like"}, constant_of([](Writer& w, const Op&) { return w.constant(1); }));
  fuse({ops::kArange},
       of_indices(
           [](Writer& w, const Op&) { return w.column().times_plus(w.argument("step"), w.argument("start")); },
           [](const Op& op) { return !is_floating(op.result().type.dtype) && gives_numbers(op); }));
  fuse({ops::kRandom}, of_indices(bernoulli_of, [](const Op& op) {
         return std::get<std::string>(op.attribute("distribution")) == "bernoulli" && !op.has("streams");
       }));
}

}  // namespace plait::rules
