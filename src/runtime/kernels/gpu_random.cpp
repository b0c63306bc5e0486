// The numbers of random.cpp in whole-tensor ATen ops, so that a GPU needs no kernel of plait's own.
#include <ATen/ops/special_ndtri.h>
#include <ATen/ops/where.h>

#include <array>
#include <numbers>

#include "base/message.h"
#include "runtime/kernel.h"

namespace plait {
namespace {

using at::Tensor;

// Bounds the temporaries, each of 8 bytes an element.
constexpr int64_t kChunkElements = 1 << 22;
constexpr int64_t kLow32 = 0xffffffff;

Tensor high_half(const Tensor& words) { return words.bitwise_right_shift(32).bitwise_and_(kLow32); }

// Philox4x32-10 gives two elements for each counter.
Tensor unit_interval(const Tensor& places, int64_t seed, int64_t call) {
  const Tensor pairs = places.bitwise_right_shift(1);
  std::array words{pairs.bitwise_and(kLow32), high_half(pairs), places.new_full({}, call & kLow32),
                   places.new_full({}, call >> 32 & kLow32)};
  std::array key{seed & kLow32, seed >> 32 & kLow32};
  for (int round = 0; round < 10; ++round) {
    const Tensor first = words[0].mul(int64_t{0xD2511F53});
    const Tensor second = words[2].mul(int64_t{0xCD9E8D57});
    words = {high_half(second).bitwise_xor(words[1]).bitwise_xor_(key[0]), second.bitwise_and(kLow32),
             high_half(first).bitwise_xor(words[3]).bitwise_xor_(key[1]), first.bitwise_and(kLow32)};
    key = {(key[0] + 0x9E3779B9) & kLow32, (key[1] + 0xBB67AE85) & kLow32};
  }
  const Tensor odd = places.bitwise_and(1).to(at::kBool);
  const Tensor high = at::where(odd, words[2], words[0]).bitwise_left_shift_(20);
  return high.bitwise_or_(at::where(odd, words[3], words[1]).bitwise_right_shift_(12))
      .to(at::kDouble)
      .add_(0.5)
      .mul_(0x1p-52);
}

Tensor quantile(const Tensor& u, const std::string& distribution, double a, double b, c10::ScalarType dtype) {
  if (distribution == "uniform") {
    const Tensor x = u.mul(b - a).add_(a);
    return x.masked_fill_(x.to(dtype).eq(x.new_full({}, b).to(dtype)), a);
  }
  if (distribution == "bernoulli") return u.lt(a);
  if (distribution == "normal") return at::special_ndtri(u).mul_(b).add_(a);
  if (distribution == "log_normal") return at::special_ndtri(u).mul_(b).add_(a).exp_();
  if (distribution == "exponential") return u.log().div_(-a);
  if (distribution == "cauchy") return u.sub(0.5).mul_(std::numbers::pi).tan_().mul_(b).add_(a);
  PLAIT_ASSERT(distribution == "geometric", distribution);
  return u.log().div_(std::log1p(-a)).ceil_();
}

}  // namespace

void random_on_gpu(Frame& frame, const std::string& distribution) {
  const Value& value = frame.result_value();
  const Tensor& result = frame.results[0] = frame.new_result();
  Tensor places = result.new_zeros({}, at::kLong);
  for (int64_t d = 0; d < value.type.rank(); ++d)
    places = places.mul(value.type.shape[d]).unsqueeze(-1).add(frame.indices(value, d));
  for (int64_t start = 0; start < result.numel(); start += kChunkElements) {
    const auto chunk = [&](const Tensor& all) { return all.view({-1}).slice(0, start, start + kChunkElements); };
    const Tensor u = unit_interval(chunk(places), frame.scalars[0].toInt(), frame.scalars[1].toInt());
    chunk(result).copy_(
        quantile(u, distribution, frame.scalars[2].toDouble(), frame.scalars[3].toDouble(), result.scalar_type()));
  }
}

}  // namespace plait
