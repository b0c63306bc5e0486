// Random ops, in terms of plait::random, whose elements do not depend on the sharding.
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/view_as_real.h>

#include <cmath>
#include <numbers>

#include "device/record/recorder.h"
#include "device/torch/generator.h"
#include "device/torch/ops/ops.h"
#include "device/torch/random_streams.h"
#include "ir/ops.h"

namespace plait {
namespace {

using Generator = std::optional<at::Generator>;

at::Tensor& draw(at::Tensor& self, const std::string& distribution, const c10::IValue& a, const c10::IValue& b,
                 const Generator& generator) {
  const RandomCall taken = next_random_call(generator);
  Engine::get().flush_if_due({});
  Recorder recorder;
  const Variation streams = streams_for(self, taken);
  const auto make = [&](Signature& signature) {
    Call call{ops::kRandom,
              {{"distribution", distribution},
               {"seed", Lifted{0}},
               {"call", Lifted{1}},
               {"a", Lifted{2}},
               {"b", Lifted{3}}}};
    if (streams.varies()) {
      call.set("streams", streams.classes());
      signature.per_device = true;
    }
    return call;
  };
  Key details(distribution.begin(), distribution.end());
  if (streams.varies()) append_list(details, streams.classes());
  const LazyPtr value =
      recorder.apply(recorder.signatures().own(ops::kRandom, {}, type_of(self), details, make), {},
                     {static_cast<int64_t>(taken.seed), static_cast<int64_t>(taken.call), a, b});
  value->variation = value->shards = streams;
  recorder.write(self, value);
  return self;
}

at::Tensor& draw_reals(at::Tensor& self, const char* distribution, double a, double b, const Generator& generator) {
  TORCH_CHECK_NOT_IMPLEMENTED(self.is_floating_point(), '"', distribution, "\" not implemented for '",
                              self.scalar_type(), "'");
  return draw(self, distribution, a, b, generator);
}

at::Tensor& uniform(at::Tensor& self, double from, double to, Generator generator) {
  TORCH_CHECK(from <= to, "uniform_ expects to return a [from, to) range, but found from=", from, " > to=", to);
  at::Tensor reals = self.is_complex() ? at::view_as_real(self) : self;
  draw_reals(reals, "uniform", from, to, generator);
  return self;
}

at::Tensor& normal(at::Tensor& self, double mean, double deviation, Generator generator) {
  TORCH_CHECK(deviation >= 0, "normal expects std >= 0.0, but found std ", deviation);
  at::Tensor reals = self.is_complex() ? at::view_as_real(self) : self;
  draw_reals(reals, "normal", mean, self.is_complex() ? deviation / std::numbers::sqrt2 : deviation, generator);
  return self;
}

at::Tensor normal_around(const at::Tensor& mean, double deviation, Generator generator) {
  return at::empty_like(mean).normal_(0, deviation, std::move(generator)).add_(mean);
}

at::Tensor normal_scaled(double mean, const at::Tensor& deviation, Generator generator) {
  return at::empty_like(deviation).normal_(0, 1, std::move(generator)).mul_(deviation).add_(mean);
}

at::Tensor normal_of_tensors(const at::Tensor& mean, const at::Tensor& deviation, Generator generator) {
  const at::Tensor noise = mean.new_empty(at::infer_size(mean.sizes(), deviation.sizes()));
  return noise.normal_(0, 1, std::move(generator)).mul_(deviation).add_(mean);
}

at::Tensor& log_normal(at::Tensor& self, double mean, double deviation, Generator generator) {
  TORCH_CHECK(deviation > 0, "log_normal_ expects std > 0.0, but found std=", deviation);
  return draw_reals(self, "log_normal", mean, deviation, generator);
}

at::Tensor& exponential(at::Tensor& self, double rate, Generator generator) {
  TORCH_CHECK(rate > 0, "exponential_ expects lambda > 0.0, but found lambda=", rate);
  return draw_reals(self, "exponential", rate, 0, generator);
}

at::Tensor& cauchy(at::Tensor& self, double median, double sigma, Generator generator) {
  TORCH_CHECK(sigma > 0, "cauchy_ expects sigma > 0.0, but found sigma=", sigma);
  return draw_reals(self, "cauchy", median, sigma, generator);
}

at::Tensor& geometric(at::Tensor& self, double p, Generator generator) {
  TORCH_CHECK(0 < p && p < 1, "geometric_ expects p to be in (0, 1), but got p=", p);
  return draw(self, "geometric", p, 0.0, generator);
}

at::Tensor& bernoulli(at::Tensor& self, double p, Generator generator) {
  TORCH_CHECK(0 <= p && p <= 1, "bernoulli_ expects p to be in [0, 1], but got p=", p);
  return draw(self, "bernoulli", p, 0.0, generator);
}

at::Tensor& bernoulli_of_tensor(at::Tensor& self, const at::Tensor& p, Generator generator) {
  const at::Tensor chance = at::empty_like(self, c10::promoteTypes(p.scalar_type(), at::kFloat));
  return self.copy_(chance.uniform_(0, 1, std::move(generator)).lt(p.to(self.device())));
}

at::Tensor& bernoulli_out(const at::Tensor& p, Generator generator, at::Tensor& out) {
  at::native::resize_output(out, p.sizes());
  return bernoulli_of_tensor(out, p, std::move(generator));
}

// The largest integer up to which the dtype holds them all.
int64_t largest_exact_integer(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kBool: return 1;
    case at::kByte: return 255;
    case at::kBFloat16: return 1 << 8;
    case at::kHalf: return 1 << 11;
    case at::kFloat: return 1 << 24;
    case at::kDouble: return int64_t{1} << 53;
    default: return std::numeric_limits<int64_t>::max() >> (64 - 8 * c10::elementSize(dtype));
  }
}

at::Tensor& integers(at::Tensor& self, int64_t from, std::optional<int64_t> to, Generator generator) {
  TORCH_CHECK(!to || from < *to, "random_ expects 'from' to be less than 'to', but got from=", from,
              " >= to=", *to);
  const int64_t largest = largest_exact_integer(self.scalar_type());
  const int64_t last = to ? *to - 1 : largest;
  const int64_t smallest = c10::isSignedType(self.scalar_type()) ? -largest - 1 : 0;
  TORCH_CHECK(self.is_floating_point() || (smallest <= from && from <= last && last <= largest),
              "random_: the range from ", from, " to ", last, " is out of bounds for ", self.scalar_type());
  const uint64_t count = static_cast<uint64_t>(last) - static_cast<uint64_t>(from) + 1;
  return draw(self, "integers", from, static_cast<int64_t>(count), generator);
}

at::Tensor& permutation(int64_t count, Generator generator, at::Tensor& out) {
  TORCH_CHECK(count >= 0, "n must be non-negative, got ", count);
  TORCH_CHECK(count - 1 <= largest_exact_integer(out.scalar_type()), "n is too large for ", out.scalar_type());
  at::Tensor keys = new_empty_tensor({count}, {1}, at::kDouble);
  out.resize_({count}).copy_(uniform(keys, 0, 1, std::move(generator)).argsort());
  return out;
}

std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double p, std::optional<bool> train) {
  if (!train.value_or(true)) return {input.clone(), at::ones_like(input, at::kBool)};
  const at::Tensor kept = at::empty_like(input, at::kBool).bernoulli_(1 - p);
  return {input.mul(kept).mul_(p == 1 ? 0 : 1 / (1 - p)), kept};
}

}  // namespace

void add_random_ops(OpRegistry& registry) {
  registry.add("uniform_", uniform);
  registry.add("normal_", normal);
  registry.add("normal.Tensor_float", normal_around);
  registry.add("normal.float_Tensor", normal_scaled);
  registry.add("normal.Tensor_Tensor", normal_of_tensors);
  registry.add("log_normal_", log_normal);
  registry.add("exponential_", exponential);
  registry.add("cauchy_", cauchy);
  registry.add("geometric_", geometric);
  registry.add("bernoulli_.float", bernoulli);
  registry.add("bernoulli_.Tensor", bernoulli_of_tensor);
  registry.add("bernoulli.out", bernoulli_out);
  registry.add("random_.from", integers);
  registry.add("random_.to", [](at::Tensor& self, int64_t to, Generator generator) -> at::Tensor& {
    return integers(self, 0, to, std::move(generator));
  });
  registry.add("random_", [](at::Tensor& self, Generator generator) -> at::Tensor& {
    return integers(self, 0, std::nullopt, std::move(generator));
  });
  registry.add("randperm.generator_out", permutation);
  registry.add("native_dropout", dropout);
}

}  // namespace plait
