// Built with that instruction set switched on, on x86-64 alone.
#ifdef __x86_64__
#define CPU_CAPABILITY AVX2
#define CPU_CAPABILITY_AVX2
#include "runtime/cpu/vector/attention_body.h"

plait::Loop plait::avx2_loop_for(Primitive op) { return CPU_CAPABILITY::select_loop(op); }
const plait::MatrixKernels* plait::avx2_matrix_kernels() { return &CPU_CAPABILITY::kMatrixKernels; }
#endif
