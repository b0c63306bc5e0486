// The numbers of cpu/random.cpp, up to the rounding of their functions.
#include <bit>

#include "base/message.h"
#include "runtime/cuda/backend.h"
#include "runtime/cuda/body_printer.h"

namespace plait::cuda {
namespace {

// `dims` are the shard's sub-dimensions, the innermost first.
constexpr const char* kText = R"cuda(
struct Arguments { Element* to; i64 count, seed, call, first; double a, b; struct { i64 size, stride; } dims[RANK]; };
template <class S> FN S narrowed(double x) { return element_of<S>((decltype(value_of(S())))x); }
FN double uniform(double u, double a, double b) {
  const double x = a + u * (b - a);
  return value_of(narrowed<Element>(x)) == value_of(narrowed<Element>(b)) ? a : x;
}
extern "C" __global__ void draw(const __grid_constant__ Arguments arguments) {
  const double a = arguments.a, b = arguments.b;
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < arguments.count; i += (i64)gridDim.x * blockDim.x) {
    i64 index = arguments.first, rest = i;
    EACH(d, RANK - 1) index += rest % arguments.dims[d].size * arguments.dims[d].stride, rest /= arguments.dims[d].size;
    const u64 bits = random_bits(arguments.seed, arguments.call, index + rest * arguments.dims[RANK - 1].stride);
    const double u = ((bits >> 12) + 0.5) * 0x1p-52;
    const u64 least = __double_as_longlong(a), count = __double_as_longlong(b);
    *reach(arguments.to + i) = element_of<Element>((decltype(value_of(Element())))(QUANTILE));
  }
}
)cuda";

const char* quantile_of(const std::string& distribution) {
  static const std::unordered_map<std::string, const char*> quantiles{
      {"integers", "(i64)(least + (count == 0 ? bits : bits % count))"},
      {"uniform", "uniform(u, a, b)"},
      {"bernoulli", "u < a"},
      {"normal", "a + b * normcdfinv(u)"},
      {"log_normal", "exp(a + b * normcdfinv(u))"},
      {"exponential", "-log(u) / a"},
      {"cauchy", "a + b * tan(3.14159265358979323846 * (u - 0.5))"},
      {"geometric", "ceil(log(u) / log1p(-a))"}};
  return quantiles.at(distribution);
}

}  // namespace

at::Tensor draw(CudaStream& stream, const Value& value, int64_t device, const Draw& draw) {
  at::Tensor result =
      stream.empty(local_shape(value.sharding, value.type.shape, device), to_torch(value.type.dtype));
  if (result.numel() == 0) return result;
  Shape dims{1, 1};
  int64_t first = 0;
  int64_t stride = 1;
  for (int64_t d = value.type.rank(); d-- > 0;) {
    const Tiling tiling =
        value.sharding.dims[d].empty() ? Tiling{{value.type.shape[d], {}}} : value.sharding.dims[d];
    for (auto part = tiling.rbegin(); part != tiling.rend(); stride *= (part++)->size) {
      const Range own = tile_range(part->size, tile_count(part->axes), tile_index(part->axes, device));
      first += own.start * stride;
      if (dims.end()[-2] * dims.back() == stride) {
        dims.end()[-2] *= own.size();
      } else {
        dims.insert(dims.end(), {own.size(), stride});
      }
    }
  }
  const auto word = [&](const c10::Scalar& number) {
    return draw.distribution == "integers" ? number.toLong() : std::bit_cast<int64_t>(number.toDouble());
  };
  Shape arguments{std::bit_cast<int64_t>(result.data_ptr()),
                  result.numel(),
                  draw.seed,
                  draw.call,
                  first,
                  word(draw.a),
                  word(draw.b)};
  arguments.insert(arguments.end(), dims.begin(), dims.end());
  const Source source{
      "draw", concat("typedef ", element_type(value.type.dtype), " Element;\n#define RANK ", dims.size() / 2,
                     "\n#define QUANTILE ", quantile_of(draw.distribution), kText)};
  stream.launch(stream.gpu().function(source), plain_blocks(result.numel()), kPlainThreads, arguments);
  return result;
}

}  // namespace plait::cuda
