// Shape functions. PyTorch has the Meta kernels of many common ops only in Python, where a C++ program cannot reach
// them, and where the first call takes a second to import SymPy.
//
// Each takes arguments on the meta device, and gives the op's returns there. It gives nothing for an op that it
// does not know, and for a call that is odd or wrong.
#pragma once

#include <ATen/EmptyTensor.h>

#include "device/torch/result_types.h"

namespace plait {

// For the ops whose sizes take arithmetic, such as convolution, and those that no CPU kernel can stand for.
std::optional<torch::jit::Stack> types_by_formula(const c10::OperatorHandle& op, const OpTraits& traits,
                                                  const NamedArguments& arguments);

// For the many ops that only compare sizes and pass them on. It runs the CPU's kernel with each size replaced by
// its rank among the sizes: [512, 64] times [64, 2048] runs as [3, 2] times [2, 4], and the result's [3, 4] is read
// back as [512, 2048]. So the checks, the dtypes and the order of the strides are the kernel's own.
std::optional<torch::jit::Stack> types_in_miniature(const c10::OperatorHandle& op, const OpTraits& traits,
                                                    const NamedArguments& arguments);

// The last resort, for any op whose sizes do not depend on its data: the same with the true sizes.
std::optional<torch::jit::Stack> types_at_full_size(const c10::OperatorHandle& op, const OpTraits& traits,
                                                    const NamedArguments& arguments);

// Unlike `new_empty`, it goes past the dispatcher, and so past Python.
inline at::Tensor new_meta(c10::IntArrayRef sizes, c10::ScalarType dtype,
                           at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return at::detail::empty_meta(sizes, dtype, format);
}

}  // namespace plait
