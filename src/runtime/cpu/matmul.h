#pragma once

namespace plait {

// The median FLOP/s of a large float32 product on a CPU device with that many threads, by the kernel that it would
// use.
double matmul_rate(int threads);

}  // namespace plait
