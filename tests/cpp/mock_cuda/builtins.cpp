// The shim's functions of numbers that the C library lacks.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

#pragma GCC visibility push(default)
extern "C" {

float mock_from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -size : size;
}

uint16_t mock_to_half(float x) {
  if (std::isnan(x)) return 0x7fff;
  // Whatever rounds to 65536 has the bits of infinity.
  const float size = std::min(std::fabs(x), 65536.0F);
  const int exponent = std::max(std::ilogb(size), -14);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return (std::signbit(x) ? 0x8000 : 0) | (((exponent + 14) << 10) + steps);
}

// Newton's method on the logarithm of the lower tail, which is concave, so the steps only go up.
double mock_normcdfinv(double p) {
  if (p > 0.5) return -mock_normcdfinv(1 - p);
  if (p == 0) return -INFINITY;
  double x = -std::sqrt(-2 * std::log(p));
  double step = 1;
  while (step > 1e-9) {
    const double tail = std::erfc(-x / std::numbers::sqrt2) / 2;
    step = std::log(p / tail) * tail * std::sqrt(2 * std::numbers::pi) * std::exp(x * x / 2);
    x += step;
  }
  return x;
}
}
#pragma GCC visibility pop
