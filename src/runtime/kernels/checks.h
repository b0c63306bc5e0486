// What the back ends' kernels for plait::check have in common.
#pragma once

#include "runtime/stream.h"

namespace plait {

struct CheckedRange {
  int64_t least;
  int64_t greatest;
  int64_t ignored;

  explicit CheckedRange(const Node& check);
};

// Contiguous, with size 1 where the tensor repeats an element.
at::Tensor distinct_elements(const at::Tensor& tensor);

// Throws what PyTorch would.
[[noreturn]] void refuse_index(const BadIndex& bad);
[[noreturn]] void refuse_index(std::string message, bool is_index_error, int64_t index);

}  // namespace plait
