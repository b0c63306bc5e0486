// Matmuls and attention in float32, on one thread, built once for each instruction set.
#pragma once

#include <cstdint>

namespace plait {

struct Matrix {
  float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_step;
  int64_t column_step;
};

// The query heads that share one key head. Rows have their elements side by side.
struct HeadGroup {
  // These are of the first query head. The others follow at `step`.
  struct PerHead {
    Matrix first;
    int64_t step;
  };

  int64_t heads;
  PerHead query;
  Matrix key;
  Matrix value;
  // Its data is null if there is none.
  PerHead mask;
  bool causal;
  float scale;
  PerHead result;
  // One column.
  PerHead logsumexp;
};

struct HeadGroupGradients {
  HeadGroup::PerHead result;
  HeadGroup::PerHead query;
  Matrix key;
  Matrix value;
};

// Gives room for that many floats, aligned to 64 bytes, until the thread asks again.
using Scratch = float* (*)(int64_t count);

struct MatrixKernels {
  // c = a @ b, or with `adds` c += a @ b. The rows of c have their elements side by side.
  void (*multiply)(Matrix a, Matrix b, Matrix c, bool adds, Scratch scratch);
  void (*attend)(const HeadGroup& group, Scratch scratch);
  void (*attend_backward)(const HeadGroup& group, const HeadGroupGradients& gradients, Scratch scratch);
};

// Null on a processor without AVX2, where ATen's kernels are the better ones.
const MatrixKernels* matrix_kernels();
const MatrixKernels* avx2_matrix_kernels();
const MatrixKernels* avx512_matrix_kernels();

float* this_threads_scratch(int64_t count);

}  // namespace plait
