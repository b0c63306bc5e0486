// Devices that are threads of the host, each with a pool of its memory.
#pragma once

#include "runtime/backend.h"

namespace plait::cpu {

std::unique_ptr<Backend> make_backend(int64_t devices);

// The files of this folder.
void add_fused_kernels(KernelTable& table);
void add_matmul_kernels(KernelTable& table);
at::Tensor multiply_wide(const at::Tensor& a, const at::Tensor& b);
void moment(Frame& frame);
at::Tensor draw(const Value& value, int64_t device, const Draw& draw);
std::optional<std::array<at::Tensor, 2>> attend(const Attention& attention);
std::optional<std::array<at::Tensor, 3>> attend_backward(const Attention& attention,
                                                         const Attention::Outcome& outcome);

}  // namespace plait::cpu
