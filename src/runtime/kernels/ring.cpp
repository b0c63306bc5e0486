// The steps of attention round a ring (see compiler/ops/ring.cpp).
#include <ATen/ops/maximum.h>

#include <limits>

#include "ir/ops.h"
#include "runtime/kernels/attention.h"

namespace plait {
namespace {

using at::Tensor;

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
constexpr double kLeastBias = std::numeric_limits<float>::lowest() / 2;

// The part of this device's queries that sees the block which it has at this step.
struct Meeting {
  Attention attention;
  int64_t first_query = 0;
  int64_t key_count = 0;

  explicit Meeting(const Frame& frame) : attention(frame) {
    const Op op(frame.program, frame.node);
    const Value& queries = frame.operand_value(0);
    const Axes axes = axes_of(queries.sharding.dims[2]);
    const int64_t own = tile_index(axes, frame.device);
    const int64_t source = (own + tile_count(axes) - op.integer("step")) % tile_count(axes);
    const Range keys = tile_range(queries.type.shape[2], tile_count(axes), source);
    key_count = keys.size();
    if (op.flag("striped")) {
      // Key i of a later device comes just after query i.
      first_query = source > own ? 1 : 0;
      key_count -= first_query;
    } else if (attention.causal && source != own) {
      attention.causal = false;
      if (source > own) key_count = 0;
    }
    attention.query = rows(attention.query);
    std::tie(attention.key, attention.value) = halves(frame.named("block").to(attention.query.dtype()));
    if (attention.mask.defined() && attention.mask.size(-1) > 1)
      attention.mask = attention.mask.narrow(-1, keys.start, key_count);
    // A kernel may scale the scores by log2(e). The least float must not overflow then, and pass for a hidden key.
    if (Tensor& mask = attention.mask; mask.defined() && mask.scalar_type() != at::kHalf)
      mask = mask.clamp_min(kLeastBias).masked_fill_(mask.eq(kMinusInfinity), kMinusInfinity);
  }

  Tensor rows(const Tensor& by_query) const { return by_query.slice(2, first_query); }

  std::pair<Tensor, Tensor> halves(const Tensor& block) const {
    const std::vector<Tensor> both = block.narrow(2, 0, key_count).chunk(2, 3);
    return {both[0], both[1]};
  }
};

// The logarithm of a row's sum of exponentials is `offset` plus `rest`. In one number, a large bias would leave no
// digits for the rest, by which the blocks are weighed.
struct Part {
  Tensor result;
  Tensor offset;
  Tensor rest;
};

Part attend(Attention attention) {
  if (!attention.mask.defined()) {
    const auto [result, logsumexp] = attention.forward();
    return {result, logsumexp, logsumexp.new_zeros({})};
  }
  const int64_t keys = attention.key.size(2);
  Tensor& mask = attention.mask;
  if (std::exchange(attention.causal, false))
    mask = mask.masked_fill(mask.new_ones({attention.query.size(2), keys}, at::kBool).triu(1), kMinusInfinity);
  const c10::ScalarType wide = c10::promoteTypes(attention.query.scalar_type(), at::kFloat);
  const Tensor top = mask.amax(-1, true).to(wide);
  // Beside such a bias the scores are rounded away, as on one device, and the keys that have it weigh the same.
  const double epsilon = wide == at::kDouble ? 0x1p-52 : 0x1p-23;
  const Tensor absorbs = top.abs().ge(32 / epsilon);
  const Tensor count = mask.eq(top).sum(-1, false, wide).mul_(mask.size(-1) == 1 ? keys : 1);
  // Any other large bias is taken out, which is exact for the keys that count.
  const Tensor shift = top.masked_fill(absorbs.logical_or(top.abs().lt(16)), 0);
  mask = mask.sub(shift.to(mask.dtype()));
  const auto [result, logsumexp] = attention.forward();
  // The kernels give 0 for a row that may look nowhere.
  const Tensor offset = logsumexp.where(absorbs.squeeze(-1), shift.squeeze(-1));
  return {result, offset.masked_fill_(top.squeeze(-1).eq(kMinusInfinity), kMinusInfinity),
          count.log().where(absorbs.squeeze(-1), logsumexp)};
}

void pack(Frame& frame) {
  const Tensor& block = frame.results[0] = frame.new_result();
  const int64_t count = frame.operands[0].size(2);
  const std::vector<Tensor> halves = block.narrow(2, 0, count).chunk(2, 3);
  for (const int i : {0, 1}) halves[i].copy_(frame.operands[i]);
  block.slice(2, count).zero_();
}

void unpack(Frame& frame) {
  std::ranges::copy(frame.operands[0].narrow(2, 0, frame.result_shapes[0][2]).chunk(2, 3), frame.results.begin());
}

// The last step leaves the result and the logsumexp in place of the total and the greatest.
void forward(Frame& frame) {
  const Op op(frame.program, frame.node);
  const bool is_first = op.integer("step") == 0;
  const Tensor& total = frame.results[0] = is_first ? frame.new_result(0).zero_() : frame.named("total");
  const Tensor& greatest = frame.results[1] =
      is_first ? frame.new_result(1).fill_(kMinusInfinity) : frame.named("greatest");
  const Tensor& weight = frame.results[2] = is_first ? frame.new_result(2).zero_() : frame.named("weight");
  if (const Meeting meeting(frame); meeting.key_count > 0) {
    const Part part = attend(meeting.attention);
    const Tensor top = at::maximum(meeting.rows(greatest), part.offset.add(part.rest));
    const Tensor shift = top.masked_fill(top.eq(kMinusInfinity), 0);
    const Tensor kept = meeting.rows(greatest).sub(shift).exp_();
    const Tensor added = part.offset.sub(shift).add_(part.rest).exp_();
    meeting.rows(total).mul_(kept.unsqueeze(3)).addcmul_(part.result, added.unsqueeze(3));
    meeting.rows(weight).mul_(kept).add_(added);
    meeting.rows(greatest).copy_(top);
  }
  if (op.integer("step") + 1 < tile_count(axes_of(frame.result_value().sharding.dims[2]))) return;
  const Tensor blind = weight.eq(0);
  total.div_(weight.masked_fill_(blind, 1).unsqueeze(3));
  greatest.masked_fill_(blind, 0).add_(weight.log());
}

void backward(Frame& frame) {
  const Meeting meeting(frame);
  if (meeting.key_count == 0) return;  // results that are left out are zeros
  const auto [of_query, of_key, of_value] =
      meeting.attention.backward({meeting.rows(frame.named("grad_out")), meeting.rows(frame.named("out")),
                                  meeting.rows(frame.named("logsumexp"))});
  for (const int r : {0, 1}) frame.results[r] = frame.new_result(r).zero_();
  meeting.rows(frame.results[0]).copy_(of_query);
  const auto [keys, values] = meeting.halves(frame.results[1]);
  keys.copy_(of_key);
  values.copy_(of_value);
}

}  // namespace

void add_ring_kernels(KernelTable& table) {
  table[ops::kPackBlock] = always(pack);
  table[ops::kUnpackBlock] = always(unpack);
  table[ops::kRingAttention] = always(forward);
  table[ops::kRingAttentionBackward] = always(backward);
}

}  // namespace plait
