// Element i of a random tensor is a function of the 64 bits at place i of the Philox stream (seed, call).
// It is computed in scalar double arithmetic, since vector code would round a shard's tail differently.
#include <ATen/Dispatch.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/native/Math.h>

#include <cmath>
#include <numbers>

#include "base/message.h"
#include "ir/ops.h"
#include "runtime/kernel.h"

namespace plait {
namespace {

// Strictly between 0 and 1.
double unit_interval(uint64_t bits) { return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52; }

// Calls `visit` with each run of this device's elements, as global row-major indices.
template <typename Visit>
void for_each_run(const Frame& frame, Visit visit) {
  const Value& value = frame.result_value();
  const Shape& shape = value.type.shape;
  int64_t last = value.type.rank() - 1;
  int64_t inner = 1;
  for (; last >= 0 && value.sharding.dims[last].empty(); --last) inner *= shape[last];
  std::vector<std::vector<Range>> ranges;
  for (int64_t d = 0; d <= last; ++d) ranges.push_back(frame.ranges(value, d));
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
void fill(const Frame& frame, T* next, Transform transform) {
  const auto seed = static_cast<uint64_t>(frame.scalars[0].toInt());
  const auto call = static_cast<uint64_t>(frame.scalars[1].toInt());
  for_each_run(frame, [&](Range run) {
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
void fill(const Frame& frame, T* data, const std::string& distribution) {
  if (distribution == "integers") {  // b values from a on; 0 stands for 2^64
    const auto low = static_cast<uint64_t>(frame.scalars[2].toInt());
    const auto count = static_cast<uint64_t>(frame.scalars[3].toInt());
    fill(frame, data,
         [=](uint64_t bits) { return static_cast<int64_t>(low + (count == 0 ? bits : bits % count)); });
    return;
  }
  const double a = frame.scalars[2].toDouble();
  const double b = frame.scalars[3].toDouble();
  const auto by_quantile = [&](auto quantile) {
    fill(frame, data, [&](uint64_t bits) { return quantile(unit_interval(bits)); });
  };
  if (distribution == "uniform") {
    by_quantile([=](double u) {
      const double x = a + u * (b - a);
      return static_cast<T>(x) == static_cast<T>(b) ? a : x;  // rounding must not reach the open end
    });
  } else if (distribution == "bernoulli") {
    by_quantile([=](double u) { return u < a ? 1.0 : 0.0; });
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

void random(Frame& frame) {
  const auto& distribution = std::get<std::string>(frame.node.call->find("distribution")->value);
  if (!frame.place.is_cpu()) return random_on_gpu(frame, distribution);
  const at::Tensor& result = frame.results[0] = frame.new_result();
  AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, result.scalar_type(), "random",
                             [&] { fill(frame, result.mutable_data_ptr<scalar_t>(), distribution); });
}

}  // namespace

void add_random_kernels(KernelTable& table) {
  table[ops::kRandom] = [](const Graph& program, const Node& node) {
    // ATen has no remainder of unsigned 64-bit integers.
    return std::get<std::string>(Op(program, node).attribute("distribution")) == "integers" ? on_cpu(random)
                                                                                            : random;
  };
}

}  // namespace plait
