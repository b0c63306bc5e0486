#define CPU_CAPABILITY DEFAULT
#include <ATen/Version.h>

#include "runtime/cpu/vector/loops_body.h"

namespace plait {

Loop loop_for(Primitive op) {
#ifdef __x86_64__
  static const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") return avx512_loop_for(op);
  if (capability == "AVX2") return avx2_loop_for(op);
#endif
  return CPU_CAPABILITY::select_loop(op);
}

}  // namespace plait
