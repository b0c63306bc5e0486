// Element i of a random tensor is a function of the 64 bits at place i of the Philox4x32-10 stream (seed, call).
// Their upper 52 bits k stand for the number (k + 0.5) / 2^52, which is strictly between 0 and 1.
#pragma once

#include <cmath>
#include <cstdint>

namespace plait {

// That number is under the probability just where k is under this.
inline int64_t bernoulli_threshold(double probability) {
  return static_cast<int64_t>(std::ceil(probability * 0x1p52 - 0.5));
}

}  // namespace plait
