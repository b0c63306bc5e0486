// The inner loops of fused ops, built once for each instruction set.
#pragma once

#include <cstdint>

#include "ir/scalar_op.h"

namespace plait {

enum class DType : int8_t;

// Some rows of an op's values. Integers are int64, at the same address and with a stride that counts those.
struct Rows {
  float* data;
  int64_t stride;
  // Each row is one number, which stands for all its columns.
  bool repeats;
};

// Over `columns` of the inputs. A column sum adds to the one row of `out`.
using Loop = void (*)(Rows out, const Rows* inputs, int64_t rows, int64_t columns);
// Between one row of values and a tensor's elements, which are `step` apart.
using Copier = void (*)(Rows row, void* tensor, int64_t step, int64_t columns);

// See kernels/philox.h.
struct Chance {
  int64_t seed;
  int64_t call;
  int64_t threshold;
};

struct Loops {
  // For an elementwise op, a row's reduction or `column_sum`. The dtype is that of a `round`.
  Loop (*find)(ScalarOp op, bool of_integers, DType dtype);
  Copier (*transfer)(DType dtype, bool stores);
  // Ones and zeros for the elements `first`, `first + step` and so on.
  void (*bernoulli)(float* out, Chance chance, int64_t first, int64_t step, int64_t count);
};

// The best that this processor has. ATEN_CPU_CAPABILITY lowers it, as it does for PyTorch's kernels.
const Loops& loops();

const Loops& avx2_loops();
const Loops& avx512_loops();

}  // namespace plait
