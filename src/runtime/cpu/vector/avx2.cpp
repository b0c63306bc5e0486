// Built with that instruction set switched on, on x86-64 alone.
#ifdef __x86_64__
#define CPU_CAPABILITY AVX2
#define CPU_CAPABILITY_AVX2
#include "runtime/cpu/vector/attention_body.h"

const plait::Loops& plait::avx2_loops() { return CPU_CAPABILITY::kLoops; }
const plait::MatrixKernels* plait::avx2_matrix_kernels() { return &CPU_CAPABILITY::kMatrixKernels; }
#endif
