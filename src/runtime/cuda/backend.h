// Devices on NVIDIA's GPUs. Matmuls, convolutions and attention are the libraries' kernels, and plait prints the
// rest.
#pragma once

#include "runtime/backend.h"
#include "runtime/cuda/stream.h"

namespace plait::cuda {

// Those that this build of PyTorch can use here.
int64_t visible_gpus();
// With the GPU of each device, which may repeat.
std::unique_ptr<Backend> make_backend(const Shape& gpus);

// The files of this folder.
void add_fused_kernels(KernelTable& table);
void add_check_kernels(KernelTable& table);
void add_matmul_kernels(KernelTable& table);
void add_grouped_mm_kernels(KernelTable& table);
at::Tensor draw(CudaStream& stream, const Value& value, int64_t device, const Draw& draw);
std::optional<std::array<at::Tensor, 2>> attend(const Attention& attention);
std::optional<std::array<at::Tensor, 3>> attend_backward(const Attention& attention,
                                                         const Attention::Outcome& outcome);

// For the kernels that take one element a thread, in a loop over the grid.
inline constexpr int kPlainThreads = 256;
inline int64_t plain_blocks(int64_t elements) {
  return std::min<int64_t>(ceil_div(elements, kPlainThreads), 1 << 14);
}

}  // namespace plait::cuda
