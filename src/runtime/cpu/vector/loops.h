// The inner loops of fused ops, built once for each instruction set.
#pragma once

#include <cstdint>

#include "ir/primitive.h"

namespace plait {

// Some rows of a term.
struct Rows {
  float* data;
  int64_t stride;
  // Each row is one number, which stands for all its columns.
  bool repeats;
};

// For a primitive up to `column_sum`, over `columns` of the inputs. A column sum adds to the one row of `out`.
using Loop = void (*)(Rows out, const Rows* inputs, int64_t rows, int64_t columns);

// The best that this processor has. ATEN_CPU_CAPABILITY lowers it, as it does for PyTorch's kernels.
Loop loop_for(Primitive op);

Loop avx2_loop_for(Primitive op);
Loop avx512_loop_for(Primitive op);

}  // namespace plait
