#define CPU_CAPABILITY DEFAULT
#include <ATen/Version.h>

#include "runtime/cpu/vector/loops_body.h"

namespace plait {

const Loops& loops() {
#ifdef __x86_64__
  static const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return avx512_loops();
  if (capability == "AVX2") return avx2_loops();
#endif
  return CPU_CAPABILITY::kLoops;
}

}  // namespace plait
