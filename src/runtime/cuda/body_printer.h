// Prints a fusion body as a CUDA kernel. Only the widths of rows that are reduced or moved are part of the text, so
// other sizes compile nothing.
#pragma once

#include "runtime/cuda/driver.h"
#include "runtime/cuda/kernel_shape.h"

namespace plait::cuda {

// What the host puts in one word of a body's arguments.
struct Word {
  enum class Kind : uint8_t {
    // Of an op.
    address,
    stride,
    first_index,
    number,
    // Of the walk.
    size,
    row_count,
    // The body's blocks along each row, and across the rows.
    tile_blocks,
    row_blocks,
    // For its sums over rows: memory of floats, and counters that are 0. The totals' come after the columns'.
    partials,
    counters,
    total_partials,
    total_counters,
  };

  Kind kind;
  int op = 0;
  int dim = 0;

  bool operator==(const Word&) const = default;
};

// Its arguments are the first block of each of `capacity` bodies, and then each body's words.
struct PrintedKernel {
  Source source;
  std::vector<Word> words;
  int64_t capacity;
};

// It has room for that many bodies, if a kernel's arguments can be so large.
PrintedKernel print_kernel(const FusionBody& body, const Walk& walk, const KernelShape& shape, int64_t bodies);

// The type of a dtype's elements in a kernel.
const char* element_type(DType dtype);
// The rows of partial sums that `add_up` needs for that many blocks. It needs no more counters than that.
inline int64_t partial_rows(int64_t blocks) { return blocks + blocks / 8 + 4; }

}  // namespace plait::cuda
