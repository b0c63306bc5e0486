// Random numbers (see kernels/philox.h) in scalar double arithmetic, since vector code would round a shard's tail
// differently.
#include <ATen/Dispatch.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/native/Math.h>

#include <cmath>
#include <numbers>

#include "base/message.h"
#include "runtime/cpu/backend.h"
#include "runtime/cpu/vector/loops.h"
#include "runtime/kernels/philox.h"

namespace plait::cpu {
namespace {

// Strictly between 0 and 1.
double unit_interval(uint64_t bits) { return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52; }

struct Shard {
  const Value& value;
  int64_t device;
  const Draw& draw;
};

// Calls `visit` with each run of this device's elements, as global row-major indices.
template <typename Visit>
void for_each_run(const Shard& shard, Visit visit) {
  const Value& value = shard.value;
  const Shape& shape = value.type.shape;
  int64_t last = value.type.rank() - 1;
  int64_t inner = 1;
  for (; last >= 0 && value.sharding.dims[last].empty(); --last) inner *= shape[last];
  std::vector<std::vector<Range>> ranges;
  for (int64_t d = 0; d <= last; ++d)
    ranges.push_back(local_ranges(value.sharding.dims[d], shape[d], shard.device));
  const auto descend = [&](const auto& self, int64_t d, int64_t outer) -> void {
    for (const Range& range : ranges[d]) {
      const int64_t base = outer * shape[d];
      if (d == last) visit(Range{(base + range.start) * inner, (base + range.stop) * inner});
      for (int64_t i = range.start; d < last && i < range.stop; ++i) self(self, d + 1, base + i);
    }
  };
  last < 0 ? visit(Range{0, inner}) : descend(descend, 0, 0);
}

template <typename T, typename Transform>
void fill(const Shard& shard, T* next, Transform transform) {
  const auto seed = static_cast<uint64_t>(shard.draw.seed);
  const auto call = static_cast<uint64_t>(shard.draw.call);
  for_each_run(shard, [&](Range run) {
    at::Philox4_32 engine(seed, call, run.start / 2);
    const auto draw = [&] {
      const uint64_t high = engine();
      return high << 32 | engine();
    };
    if (run.start % 2 == 1) draw();
    for (int64_t i = 0; i < run.size(); ++i) *next++ = static_cast<T>(transform(draw()));
  });
}

template <typename T>
void fill(const Shard& shard, T* data, const std::string& distribution) {
  if (distribution == "integers") {  // b values from a on; 0 stands for 2^64
    const auto low = static_cast<uint64_t>(shard.draw.a.toLong());
    const auto count = static_cast<uint64_t>(shard.draw.b.toLong());
    fill(shard, data,
         [=](uint64_t bits) { return static_cast<int64_t>(low + (count == 0 ? bits : bits % count)); });
    return;
  }
  const double a = shard.draw.a.toDouble();
  const double b = shard.draw.b.toDouble();
  const auto by_quantile = [&](auto quantile) {
    fill(shard, data, [&](uint64_t bits) { return quantile(unit_interval(bits)); });
  };
  if (distribution == "uniform") {
    by_quantile([=](double u) {
      const double x = a + u * (b - a);
      return static_cast<T>(x) == static_cast<T>(b) ? a : x;  // rounding must not reach the open end
    });
  } else if (distribution == "bernoulli") {
    std::array<float, 1024> block{};
    const Chance chance{shard.draw.seed, shard.draw.call, bernoulli_threshold(a)};
    for_each_run(shard, [&](Range run) {
      for (int64_t count = 0; run.size() > 0; run.start += count) {
        count = std::min(run.size(), std::ssize(block));
        loops().bernoulli(block.data(), chance, run.start, 1, count);
        data =
            std::transform(block.begin(), block.begin() + count, data, [](float x) { return static_cast<T>(x); });
      }
    });
  } else if (distribution == "normal") {
    by_quantile([=](double u) { return a + b * calc_ndtri(u); });
  } else if (distribution == "log_normal") {
    by_quantile([=](double u) { return std::exp(a + b * calc_ndtri(u)); });
  } else if (distribution == "exponential") {
    by_quantile([=](double u) { return -std::log(u) / a; });
  } else if (distribution == "cauchy") {
    by_quantile([=](double u) { return a + b * std::tan(std::numbers::pi * (u - 0.5)); });
  } else {
    PLAIT_ASSERT(distribution == "geometric", distribution);
    by_quantile([=](double u) { return std::ceil(std::log(u) / std::log1p(-a)); });
  }
}

}  // namespace

at::Tensor draw(const Value& value, int64_t device, const Draw& draw) {
  at::Tensor result =
      at::detail::empty_cpu(local_shape(value.sharding, value.type.shape, device), to_torch(value.type.dtype));
  AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, result.scalar_type(), "random", [&] {
    fill({value, device, draw}, result.mutable_data_ptr<scalar_t>(), draw.distribution);
  });
  return result;
}

}  // namespace plait::cpu
