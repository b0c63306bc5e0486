// For loops that are written for DistributedDataParallel, in which each process has data of its own.
#pragma once

#include <ATen/core/Tensor.h>

namespace plait {

// From now on a tensor is each process's own, unless it is a weight that is split over them or is made of such.
// Every process calls it at the same point. See compiler/spmd/separate.h.
void separate_processes();
bool are_processes_separate();

// The mean of the processes' gradients for a parameter, with the parameter's sharding. All of them call the
// parameter by the same `number`.
at::Tensor average_gradient(const at::Tensor& parameter, int64_t number, const at::Tensor& gradient);

// Equal in two processes only if the tensor's storage has the same content in both. It runs nothing.
uint64_t fingerprint_of_content(const at::Tensor& tensor);

}  // namespace plait
