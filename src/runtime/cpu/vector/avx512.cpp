// Built with that instruction set switched on, on x86-64 alone.
#ifdef __x86_64__
#define CPU_CAPABILITY AVX512
#define CPU_CAPABILITY_AVX512
#include "runtime/cpu/vector/attention_body.h"

const plait::Loops& plait::avx512_loops() { return CPU_CAPABILITY::kLoops; }
const plait::MatrixKernels* plait::avx512_matrix_kernels() { return &CPU_CAPABILITY::kMatrixKernels; }
#endif
