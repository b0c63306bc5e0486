// The fusion bodies of activations and of their gradients. Their rule is `pointwise`.
#include <numbers>

#include "compiler/ops/families.h"

namespace plait::rules {
namespace {

using enum ScalarOp;
using Writer = BodyWriter;

// gelu(x) is x times `cumulative`, and its derivative is `cumulative` plus x times `density`.
struct Gelu {
  Element x;
  Element cumulative;
  Element density;

  Gelu(Writer& w, const Op& op) : x(w.argument("self")) {
    const Element half = w.constant(0.5);
    const Element square = x * x;
    if (std::get<std::string>(op.attribute("approximate")) == "none") {
      cumulative = (x * (std::numbers::sqrt2 / 2)).map(erf).times_plus(half, half);
      density = (square * -0.5).map(exp) * (std::numbers::inv_sqrtpi / std::numbers::sqrt2);
      return;
    }
    const double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const Element t = (x * square.times_plus(w.constant(scale * 0.044715), w.constant(scale))).map(tanh);
    cumulative = t.times_plus(half, half);
    density = (t * t).one_minus() * square.times_plus(w.constant(scale * 0.044715 * 1.5), w.constant(scale / 2));
  }
};

Element relu(Writer& w, const Op& /*op*/) {
  const Element x = w.argument("self");
  return (x < x.like(0)).select(x.like(0), x);
}

Element threshold_backward(Writer& w, const Op& /*op*/) {
  return (w.argument("self") <= w.argument("threshold")).select(w.constant(0), w.argument("grad_output"));
}

Element silu_backward(Writer& w, const Op& /*op*/) {
  const Element x = w.argument("self");
  const Element s = x.map(sigmoid);
  return w.argument("grad_output") * s * x.times_plus(s.one_minus(), w.constant(1));
}

Element gelu(Writer& w, const Op& op) {
  const Gelu g(w, op);
  return g.x * g.cumulative;
}

Element gelu_backward(Writer& w, const Op& op) {
  const Gelu g(w, op);
  return w.argument("grad_output") * g.x.times_plus(g.density, g.cumulative);
}

}  // namespace

void add_activations(OpTable& table) {
  const auto fuse = [&](const char* family, const PointwiseBody& body) {
    table.set({family}, &OpInfo::fusion, on_reals(body));
  };
  fuse("relu", relu);
  fuse("threshold_backward", threshold_backward);
  fuse("sigmoid_backward", [](Writer& w, const Op&) {
    return w.argument("grad_output") * w.argument("output").one_minus() * w.argument("output");
  });
  fuse("tanh_backward", [](Writer& w, const Op&) {
    return w.argument("grad_output") * (w.argument("output") * w.argument("output")).one_minus();
  });
  fuse("silu", [](Writer& w, const Op&) { return w.argument("self") * w.argument("self").map(sigmoid); });
  fuse("silu_backward", silu_backward);
  fuse("gelu", gelu);
  fuse("gelu_backward", gelu_backward);
  fuse("native_dropout_backward",
       [](Writer& w, const Op&) { return w.argument("grad_output") * w.argument("mask") * w.argument("scale"); });
}

}  // namespace plait::rules
