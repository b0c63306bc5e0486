// Attention by the back end's fused kernel, or where it has none by the plain formula.
#include "runtime/kernels/attention.h"

#include <ATen/ops/arange.h>

#include <cmath>
#include <limits>

#include "ir/ops.h"
#include "runtime/backend.h"

namespace plait {
namespace {

using at::Tensor;

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// Where a query may not look, given the queries' positions.
Tensor later_keys(const Tensor& positions, int64_t key_count) {
  return at::arange(key_count, positions.options()).gt(positions.unsqueeze(1));
}

// Its tensors are [batch, key heads, the queries of all the heads that share one, width].
class Formula {
 public:
  explicit Formula(const Attention& a)
      : a_(a),
        dtype_(to_torch(accumulation_type(from_torch(a.query.scalar_type())))),
        query_(grouped(a.query)),
        key_(a.key.to(dtype_)),
        value_(a.value.to(dtype_)) {}

  std::array<Tensor, 2> forward() const {
    const Tensor weights = scores();
    const Tensor greatest = weights.amax(3, true);
    const Tensor is_blind = greatest.eq(kMinusInfinity);
    const Tensor total =
        weights.sub_(greatest.masked_fill_(is_blind, 0)).exp_().sum(3, true).masked_fill_(is_blind, 1);
    if (a_.dropout > 0) weights.mul_(kept());
    return {by_head(grouped(weights).matmul(value_)).div_(total.mul(1 - a_.dropout)).to(a_.query.dtype()),
            total.log().add_(greatest).squeeze(3)};
  }

  std::array<Tensor, 3> backward(const Attention::Outcome& outcome) const {
    const Tensor weights = scores().sub_(outcome.logsumexp.unsqueeze(3)).exp_();
    // Beside a huge bias, the logsumexp has lost the logarithm of the row's sum. Without dropout that is so for
    // PyTorch's own kernels too, and the keys may be only some of the row's.
    if (a_.dropout > 0) weights.div_(weights.sum(3, true).clamp_min_(std::numeric_limits<float>::min()));
    const Tensor gradient = grouped(outcome.gradient);
    const Tensor of_weights = by_head(gradient.matmul(value_.mT()));
    const Tensor factors = a_.dropout > 0 ? kept().div_(1 - a_.dropout) : Tensor();
    if (factors.defined()) of_weights.mul_(factors);
    const Tensor mean = factors.defined() ? of_weights.mul(weights).sum(3, true)
                                          : by_head(gradient).mul(outcome.result).sum(3, true);
    const Tensor of_scores = grouped(of_weights.sub_(mean).mul_(weights));
    if (factors.defined()) weights.mul_(factors);
    const auto narrow = [&](const Tensor& wide) { return wide.to(a_.query.dtype()); };
    return {narrow(by_head(of_scores.matmul(key_)).mul_(a_.scale)),
            narrow(of_scores.mT().matmul(query_).mul_(a_.scale)), narrow(grouped(weights).mT().matmul(gradient))};
  }

 private:
  Tensor grouped(const Tensor& heads) const {
    return heads.to(dtype_).reshape({heads.size(0), a_.key.size(1), -1, heads.size(3)});
  }
  Tensor by_head(const Tensor& groups) const {
    return groups.view({groups.size(0), a_.query.size(1), -1, groups.size(3)});
  }

  Tensor scores() const {
    Tensor all = by_head(query_.mul(a_.scale).matmul(key_.mT()));
    if (a_.mask.defined()) all.add_(a_.mask);
    if (a_.causal)
      all.masked_fill_(later_keys(at::arange(all.size(2), all.options().dtype(at::kLong)), all.size(3)),
                       kMinusInfinity);
    return all;
  }

  // What dropout on the whole matrix of weights would keep.
  Tensor kept() const {
    Value weights = a_.whole_query();
    weights.type.shape[3] = a_.key.size(2);
    weights.type.dtype = from_torch(dtype_);
    return a_.frame.backend.draw(a_.frame, weights, {"bernoulli", a_.seed, a_.call, 1 - a_.dropout});
  }

  const Attention& a_;
  c10::ScalarType dtype_;
  Tensor query_;
  Tensor key_;
  Tensor value_;
};

// A step of a ring has only some of the keys. With only some of a key's queries, the key's gradient is partial, and
// forward must use the kernel that backward will, so that both have the same scores and the same dropout.
bool has_partial_results(const Op& op) {
  const auto tiles = [&](const char* name) { return tile_count(op.value(op.tensor(name)).sharding.tiled_axes()); };
  return op.tensor("block") || tiles("query") > tiles("key");
}

// A device that has only some of the queries, and all the keys, must be told which it has.
Attention attention_of(const Frame& frame) {
  Attention a(frame);
  if (!a.causal || a.whole_query().sharding.dims[2].empty()) return a;
  const Tensor hidden = later_keys(frame.indices(a.whole_query(), 2), a.key.size(2));
  a.mask = (a.mask.defined() ? a.mask : a.query.new_zeros({})).masked_fill(hidden, kMinusInfinity);
  a.causal = false;
  return a;
}

void forward(Frame& frame) { std::ranges::copy(attention_of(frame).forward(), frame.results.begin()); }

void backward(Frame& frame) {
  std::ranges::copy(
      attention_of(frame).backward({frame.named("grad_out"), frame.named("out"), frame.named("logsumexp")}),
      frame.results.begin());
}

}  // namespace

Attention::Attention(const Frame& of)
    : frame(of),
      query(of.named("query")),
      key(of.named("key")),
      value(of.named("value")),
      mask(of.named("attn_mask")) {
  const Op op(of.program, of.node);
  causal = op.flag("is_causal");
  scale = op.number("scale", 1 / std::sqrt(static_cast<double>(query.size(3))));
  if (has_partial_results(op) && !of.program.rounds_partials) {
    const c10::ScalarType wide = to_torch(accumulation_type(from_torch(query.scalar_type())));
    for (Tensor* tensor : {&query, &key, &value, &mask}) {
      if (tensor->defined() && tensor->element_size() == 2) *tensor = tensor->to(wide);
    }
  }
  if (!op.has("dropout")) return;
  dropout = of.number(op.attribute("dropout")).toDouble();
  seed = of.seed();
  call = of.number(op.attribute("call")).toInt();
}

const Value& Attention::whole_query() const {
  const Op op(frame.program, frame.node);
  return op.value(op.tensor("query"));
}

std::array<Tensor, 2> Attention::forward() const {
  const auto fused = frame.backend.attend(*this);
  return fused ? *fused : Formula(*this).forward();
}

std::array<Tensor, 3> Attention::backward(const Outcome& given) const {
  const Outcome outcome{given.gradient.to(query.dtype()), given.result.to(query.dtype()), given.logsumexp};
  const auto fused = frame.backend.attend_backward(*this, outcome);
  return fused ? *fused : Formula(*this).backward(outcome);
}

void add_attention_kernels(KernelTable& table) {
  table[ops::kAttention] = always(forward);
  table[ops::kAttentionBackward] = always(backward);
}

}  // namespace plait
