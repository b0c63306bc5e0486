#include "runtime/cpu/vector/matrices.h"

#include <ATen/Version.h>

#include <vector>

namespace plait {

const MatrixKernels* matrix_kernels() {
#ifdef __x86_64__
  static const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return avx512_matrix_kernels();
  if (capability == "AVX2") return avx2_matrix_kernels();
#endif
  return nullptr;
}

float* this_threads_scratch(int64_t count) {
  struct alignas(64) Line {
    float floats[16];
  };
  thread_local std::vector<Line> lines;
  if (std::ssize(lines) <= count / 16) lines.resize(count / 16 + 1);
  return lines[0].floats;
}

}  // namespace plait
